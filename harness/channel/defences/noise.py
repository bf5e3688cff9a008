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
    """Add Gaussian noise of standard deviation `std` to every entry.

    Right after a `clip`, this gives a local epsilon for each client. The server then cannot tell
    the client's data from any other data of the same size, which a round's line calls the relation
    "replace". Other data can move a clipped update by twice the clip's `norm`, so the noise
    multiplier is `std / (2 * norm)`. The server knows who takes part, so sampling clients does not
    lower the epsilon.

    There is no epsilon without that `clip`, if running statistics travel, or for a subclass that
    declares no `privacy_event`.
    """

    std: PositiveFloat = 0.01

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return noised(update, self.std, generator)

    def distortion(self) -> Distortion:
        return Distortion(noise=self.std)

    def privacy_event(self) -> GaussianNoising:
        return GaussianNoising(self.std)
