"""What a client does to leak less: to its batches, to its gradients, or to its update."""

from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from meta import Params
from meta.params import Batch, LossFunction

from ..core.errors import InputError
from ..core.registry import Registry
from ..privacy.distortion import Distortion, Stage
from ..privacy.events import Clipping, GaussianNoising
from ..privacy.mechanisms import clipped, noised


@dataclass(frozen=True, eq=False)
class Step:
    """What a defence sees of one training step.

    Attributes:
        model: Gives the structure. Run it as `meta.functional_forward(model, weights, inputs)`.
        weights: The trained weights before this step.
        inputs: With `targets`, the batch, after every defence's `defend_batch`.
        loss_fn: The client's loss.
        generator: The client's private randomness.
    """

    model: nn.Module
    weights: Params
    inputs: Any
    targets: Tensor
    loss_fn: LossFunction
    generator: torch.Generator


class Defence(Stage):
    """Overrides any of three stages: `defend_batch`, `defend_gradient` and `apply`.

    A client's defences run in their order at each stage, and draw randomness from the generator
    that they are given. An attacker knows their code, though not their draws: it runs the first
    two stages with randomness of its own, and `stand_in` in place of the third.
    """

    def defend_batch(self, inputs: Any, targets: Tensor, generator: torch.Generator) -> Batch:
        """The batch that a step trains on."""
        return inputs, targets

    def defend_gradient(self, gradient: Params, step: Step) -> Params:
        """The gradient that the optimizer follows."""
        return gradient

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        """The update that is compressed and sent."""
        return update

    def stand_in(self, update: Params) -> Params:
        """The differentiable part of `apply`, with no fresh randomness."""
        return update

    def decode_update(self, update: Params) -> Params:
        """On the server: undo what `apply` did that is public, such as a rotation."""
        return update

    def overrides(self, *stages: str) -> bool:
        """Whether this defence has code of its own for any of these methods."""
        return any(getattr(type(self), stage) is not getattr(Defence, stage) for stage in stages)

    def model_post_init(self, context: Any, /) -> None:
        if not self.overrides(*TRAINING_STAGES, "apply"):
            raise InputError(
                f"The defence {type(self).__name__} does nothing. Give it one of the methods "
                f"{', '.join(TRAINING_STAGES)} and apply."
            )


TRAINING_STAGES = ("defend_batch", "defend_gradient")
"""Those that run inside a client's steps, and see its examples."""

DEFENCES: Registry[Defence] = Registry("defence", Defence)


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
