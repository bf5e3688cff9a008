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
    """Something that a client does to leak less.

    A subclass overrides any of four stages: `defend_model` changes the model, `defend_batch` each
    batch, `defend_gradient` each step's gradient, and `apply` the finished update. Declare settings
    as annotated fields, and register it with `@harness.DEFENCES.register("name")`. A client's
    defences run in their order at each stage, and must draw randomness from the generator that they
    are given.
    `apply` and `decode_update` always get CPU tensors. Batches and gradients are on the run's
    device.

    An attacker knows the code, though not the draws. It runs the code to undo what is public in it
    and to imitate the rest, so nothing more need be written. You may add `stand_in`, and declare
    what the defence does in `distortion` and `privacy_event`. A subclass inherits neither
    declaration.
    """

    fewest_examples: ClassVar[int] = 1
    """It does nothing to a smaller batch."""

    def defend_model(self, model: nn.Module, inputs: Inputs) -> nn.Module:
        """The model that the server, the clients and the attacker all use.

        It runs whenever the model is built, and may change the one that it is given. New layers
        draw from torch's own generator, as dropout does, and only in train mode. They add terms to
        the loss by calling `harness.add_penalty` in their `forward`.
        """
        return model

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        """Raise an `InputError` unless it can defend the training of `model` on such inputs."""

    def defend_batch(self, inputs: Any, targets: Tensor, generator: torch.Generator) -> Batch:
        """The inputs and targets that a step trains on, in place of those given.

        After `mixup`, `targets` is a blend of two sets and no longer a tensor. The client's loss
        takes it as it is.
        """
        return inputs, targets

    def defend_gradient(self, gradient: Params, step: Step) -> Params:
        """The gradient that the optimizer follows."""
        return gradient

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        """The update that is compressed and sent. It runs once a round.

        `update` maps names to tensors, and also holds any extras of the client's algorithm.
        """
        return update

    def stand_in(self, update: Params) -> Params:
        """A differentiable form of `apply` with no fresh randomness, for an attacker's search.

        It is optional, and is used where `apply` cannot be undone.
        """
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
"""The defences, by the names that the setting `defences` takes."""
