"""All that an attacker makes of the defences' code, worked out once for each message."""

import warnings
from dataclasses import dataclass, field, replace

import torch

from harness.observation import Observation

from ..derived import Derived
from ..steps import as_one_step
from .in_steps import InSteps
from .trials import Map
from .undoing import Undoing

_KEY = "_derivation"


@dataclass(frozen=True, eq=False)
class Derivation:
    """What came of running a message's stages.

    Attributes:
        message: With derived stages in place of the real ones, unless none needed that.
        notes: A sentence on each thing that was undone, fitted or imitated.
        obstacles: Why a stage is not modelled, by what it is called.
        forwards: In this order, they take `message`'s update to the one that arrived.
    """

    message: Observation | None = None
    notes: list[str] = field(default_factory=list)
    obstacles: dict[str, str] = field(default_factory=dict)
    forwards: list[Map] = field(default_factory=list)


def undone(observation: Observation) -> Observation:
    """The message with all that is public and invertible undone, or `observation` if nothing is.

    Its channel holds what is left of each stage, as trials of the stage's own code showed it. Such
    a message is for attacks to read, and cannot be saved.
    """
    return derivation(observation).message or observation


def undone_over_steps(observation: Observation) -> Observation:
    """`undone`, for an attack that reads the update and replays no step.

    A public map of each step's gradient is about the same map of their sum, and is undone there.
    """
    observation = undone(observation)
    if any(defence.overrides("defend_gradient") for defence in observation.channel.defences):
        derived = derivation(as_one_step(observation))
        if derived.message is not None and derived.forwards:
            return derived.message
    return observation


def unmodelled(observation: Observation) -> list[str]:
    """A sentence for each stage that could not be modelled, even by running its code."""
    return [
        f"The attack could not model {stage}: {obstacle}. So a failure proves nothing."
        for stage, obstacle in derivation(observation).obstacles.items()
    ]


def derivation(observation: Observation) -> Derivation:
    # Kept on the frozen observation, as `cached_property` would, so that it goes when that does.
    known = vars(observation)
    if _KEY not in known:
        known[_KEY] = found = _derive(observation)
        if found.message is not None:
            vars(found.message)[_KEY] = Derivation(obstacles=found.obstacles)
    return known[_KEY]


def _derive(seen: Observation) -> Derivation:
    channel = seen.channel
    if not channel.defences and channel.compressor.lossless:
        return Derivation()
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A trial may well overflow.
        steps, message = InSteps(seen), seen
        if list(map(id, steps.defences)) != list(map(id, channel.defences)):
            channel = channel.model_copy(update={"defences": steps.defences})
            message = replace(seen, channel=channel, caveats=(*seen.caveats, *steps.caveats))
        undoing = Undoing(message)
        message = undoing.result() or message
    derived = (stage for stage in message.channel.defences if isinstance(stage, Derived))
    obstacles = steps.obstacles | {one.source: one.obstacle for one in derived if one.obstacle}
    notes = list(dict.fromkeys(undoing.notes))
    return Derivation(None if message is seen else message, notes, obstacles, undoing.forwards)
