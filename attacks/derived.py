"""The stages that an attacker writes for itself, in place of those that it has tried out."""

import copy
from collections.abc import Callable
from typing import Any, Literal, Self

import torch

from harness.channel.compressor import Compressor, StandIn
from harness.channel.defences import DEFENCES, Defence
from harness.privacy.distortion import Distortion, Stage
from meta import Params

Apply = Callable[[Params, torch.Generator], Params]


class Derived(Defence):
    """What is left of a defence or a compressor.

    Args:
        source: Such as "the defence 'flip'".
        code: Runs it.
        declared: What trials showed it to do.
        free_scale: The attack fits one factor to the whole message, or one to each tensor.
        obstacle: Why it is not modelled, if it is not.
        is_tried: False while `declared` still awaits the trials.
    """

    source: str
    code: Apply
    declared: Distortion
    free_scale: Literal["whole", "each"] | None = None
    obstacle: str | None = None
    is_tried: bool = True

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return self.code(update, generator)

    def distortion(self) -> Distortion:
        return self.declared


class Imitated(Derived):
    imitation: StandIn

    def stand_in(self, update: Params) -> Params:
        return self.imitation(update)

    def distortion(self) -> Distortion:
        return self.declared


class Decoded(Imitated):
    """A public map that stays in the channel, since something is lost on its far side.

    Args:
        decode: Solves for the map's input.
        decode_nearby: The same near the observed message, cheaply and differentiably.
    """

    decode: StandIn
    decode_nearby: StandIn

    def decode_update(self, update: Params) -> Params:
        return self.decode(update)

    def distortion(self) -> Distortion:
        return self.declared

    def linearised(self) -> Self:
        return self.model_copy(update={"decode": self.decode_nearby})


def sees_update(stage: Stage) -> bool:
    return stage.overrides("apply") if isinstance(stage, Defence) else isinstance(stage, Compressor)


def has_stand_in(stage: Stage) -> bool:
    if isinstance(stage, Defence):
        return stage.overrides("stand_in")
    methods = "imitate", "imitate_all", "stand_in"
    return any(getattr(type(stage), name) is not getattr(Compressor, name) for name in methods)


def altered(defence: Defence, **methods: Any) -> Defence:
    """A copy with these methods in place of its own, and the same name and declaration."""
    kind = type(defence)
    body = {"distortion": kind.distortion, "__module__": kind.__module__, **methods}
    changed = copy.copy(defence)
    object.__setattr__(changed, "__class__", type(DEFENCES.name_of(defence), (kind,), body))
    return changed


def without(defence: Defence, *methods: str) -> list[Defence]:
    """A copy that lacks these methods, or none if it would then do nothing."""
    stages = [name for name in vars(Defence) if name.startswith("defend_") or name == "apply"]
    if not defence.overrides(*(name for name in stages if name not in methods)):
        return []
    return [altered(defence, **{name: getattr(Defence, name) for name in methods})]
