"""Pick the attack, and run it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.modalities.graphs.inputs import GraphInput
from harness.observation import Observation

from .attack import ATTACKS, UNKNOWN_LABEL, Budget, Reconstruction
from .graphs.recovery import GraphRecovery
from .images.closed_form import ClosedForm, mismatch_of
from .images.matching import GradientMatching
from .steps import replayable

_CLOSED_FORM_SHARE = 0.5


def invert(
    observation: Observation,
    *,
    seconds: float | None = None,
    seed: int = 0,
    method: Any = None,
    progress: Callable[[float], None] | None = None,
) -> Reconstruction:
    """Rebuild the private data behind `observation`.

    Args:
        observation: All that the attack gets.
        seconds: A time budget. Without one the attack takes a fixed number of steps, and repeats
            exactly for one seed.
        seed: The attack's randomness.
        method: An attack, its name, or a table with its name and settings. By default, the
            strongest that applies.
        progress: Called with the share of the work that is done.
    """
    if not isinstance(observation, Observation):
        raise InputError(f"invert takes an Observation, not a {type(observation).__name__}.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"seconds must be above 0 and finite, not {seconds}.")
    if method is None and isinstance(observation.inputs, GraphInput):
        method = GraphRecovery()
    run = _strongest if method is None else ATTACKS.resolve(method).run
    device = next(observation.model.parameters()).device
    with borrowed_torch_generator(derive_seed(seed, "attack"), device):
        return run(observation, Budget(seconds, progress), seed)


def _strongest(observation: Observation, budget: Budget, seed: int) -> Reconstruction:
    """The closed form where it is verified. Otherwise matching, unless it fits the update worse."""
    share = Budget(budget.seconds and _CLOSED_FORM_SHARE * budget.seconds, None, budget.clock)
    try:
        solved = ClosedForm().run(observation, share, seed)
    except InputError as reason:
        return _noting(_match(observation, budget, seed), closed_form=str(reason))
    if solved.details["verified"] or solved.details["interrupted"]:
        budget.report(1)
        return solved
    try:
        matched = _match(observation, budget, seed)
    except KeyboardInterrupt:  # Matching had no guess yet.
        return _noting(solved, interrupted=True)
    # Measured again, since matching may have minimised another distance.
    if _has_labels(solved) and solved.mismatch < (
        mismatch_of(replayable(observation, budget.seconds), matched.inputs, matched.labels)
        if _has_labels(matched)
        else matched.mismatch
    ):
        return _noting(solved, interrupted=matched.details.get("interrupted", False))
    return _noting(matched, closed_form="It was not verified, and fitted the update worse.")


def _has_labels(found: Reconstruction) -> bool:
    """Without labels that the loss accepts, a guess cannot be replayed."""
    return found.labels.is_floating_point() or bool((found.labels != UNKNOWN_LABEL).any())


def _match(observation: Observation, budget: Budget, seed: int) -> Reconstruction:
    left = budget.seconds and max(budget.seconds - budget.elapsed(), 1e-3)
    return GradientMatching().run(observation, Budget(left, budget.report, budget.clock), seed)


def _noting(found: Reconstruction, **details: Any) -> Reconstruction:
    return replace(found, details=found.details | details)
