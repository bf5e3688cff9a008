"""Pick the attack, and run it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.core.devices import full_precision
from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.observation import Observation
from meta.internals import find

from .attack import ATTACKS, Budget, Reconstruction
from .modality import modality_name, modality_named
from .replay import undeclared
from .stand_in.derivation import Derivation, derivation


def invert(
    observation: Observation,
    *,
    seconds: float | None = None,
    seed: int = 0,
    method: Any = None,
    progress: Callable[[float], None] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Reconstruction:
    """Rebuild the private examples behind one message.

    The defences' own code is run first, to undo what is public in them and to imitate the rest.
    `details["adapted"]` says what came of that. An attack whose `channel_aware` is False gets the
    message as it arrived. A poor result shows that this attack failed, not that the data is
    private.

    Args:
        observation: What the server knows of the message. It is all that the attack gets.
        seconds: A time budget, which includes preparation. Without one the attack does a fixed
            amount of work, and repeats exactly for one seed.
        seed: The source of the attack's randomness.
        method: An attack, its name in `ATTACKS`, or a dict with its name and settings, such as
            `{"name": "matching", "iterations": 200}`. By default it is the strongest that applies.
        progress: A function that is called with the fraction of the work that is done.
        clock: What `seconds` are counted on. Under `time.process_time`, other load on the machine
            does not shrink the budget.

    Raises:
        NotApplicableError: No attack rebuilds this kind of data.
        InputError: The named method does not apply to this message, or the message is too large.
    """
    if not isinstance(observation, Observation):
        raise InputError(f"invert takes an Observation, not a {type(observation).__name__}.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"seconds must be above 0 and finite, not {seconds}.")
    modality = modality_named(modality_name(observation.inputs))
    attack = None if method is None else ATTACKS.resolve(method)
    run = modality.attack if attack is None else attack.run
    if seconds is not None:
        # torch imports this on first use, which would take seconds from a process's first attack.
        find("torch._dynamo")
    budget = Budget(seconds, progress, clock)
    is_aware = getattr(attack, "channel_aware", True)
    device = next(observation.model.parameters()).device
    with full_precision(device):
        derived = derivation(observation) if is_aware else Derivation()
        with borrowed_torch_generator(derive_seed(seed, "attack"), device):
            found = run(derived.message or observation, budget, seed)
    details = dict(found.details)
    if derived.message is not None:
        details["adapted"] = derived.notes
        if "approximations" in details and (guessed := undeclared(observation)):
            reasons = list(dict.fromkeys([*details["approximations"], *guessed]))
            details |= {"approximate": True, "approximations": reasons}
    return replace(found.to(device), description=observation.inputs, details=details)
