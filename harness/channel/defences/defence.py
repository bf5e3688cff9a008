"""What a client does to leak less: to its model, its batches, its gradients or its update."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from meta import Params
from meta.params import Batch, LossFunction

from ...core.errors import InputError
from ...core.registry import Registry
from ...modalities.inputs import Inputs
from ...privacy.distortion import Stage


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
    """Overrides any of four stages: `defend_model`, `defend_batch`, `defend_gradient`, `apply`.

    A client's defences run in their order at each stage, and draw randomness from the generator
    that they are given. An attacker knows their code, though not their draws: it has the defended
    model, runs the next two stages with randomness of its own, and `stand_in` in place of the last.
    """

    fewest_examples: ClassVar[int] = 1
    """It does nothing to a smaller batch."""

    def defend_model(self, model: nn.Module, inputs: Inputs) -> nn.Module:
        """The model that the server and all clients use. It may change the one that it is given.

        New layers draw from torch's own generator, as dropout does, and add terms to the loss with
        `add_penalty`.
        """
        return model

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        """Raise an `InputError` unless it can defend the training of `model` on such inputs."""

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
        if not self.overrides("defend_model", *TRAINING_STAGES, "apply"):
            raise InputError(
                f"The defence {type(self).__name__} does nothing. Give it one of the methods "
                f"defend_model, {', '.join(TRAINING_STAGES)} and apply."
            )


TRAINING_STAGES = ("defend_batch", "defend_gradient")
"""Those that run inside a client's steps, and see its examples."""

DEFENCES: Registry[Defence] = Registry("defence", Defence)
