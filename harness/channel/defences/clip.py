"""Bound the length of an update."""

import torch
from pydantic import PositiveFloat

from meta import Params

from ...privacy.distortion import Distortion
from ...privacy.events import Clipping
from ...privacy.mechanisms import clipped
from .defence import DEFENCES, Defence


@DEFENCES.register("clip")
class Clip(Defence):
    """Scale the update down to an L2 norm of at most `norm`, taken over all its tensors."""

    norm: PositiveFloat = 1.0

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return self.stand_in(update)

    def stand_in(self, update: Params) -> Params:
        return clipped(update, self.norm)

    def distortion(self) -> Distortion:
        return Distortion(scaled=True)

    def privacy_event(self) -> Clipping:
        return Clipping(self.norm)
