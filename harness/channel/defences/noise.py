"""Add noise to an update."""

import torch
from pydantic import PositiveFloat

from meta import Params

from ...privacy.distortion import Distortion
from ...privacy.events import GaussianNoising
from ...privacy.mechanisms import noised
from .defence import DEFENCES, Defence


@DEFENCES.register("noise")
class GaussianNoise(Defence):
    """Add Gaussian noise of standard deviation `std` to every entry."""

    std: PositiveFloat = 0.01

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return noised(update, self.std, generator)

    def distortion(self) -> Distortion:
        return Distortion(noise=self.std)

    def privacy_event(self) -> GaussianNoising:
        return GaussianNoising(self.std)
