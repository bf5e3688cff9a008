"""Refuse a message that is too large to attack, before anything of its size is allocated."""

import math

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.core.memory import check_memory
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from harness.observation import Observation
from meta.internals import base_of
from meta.internals.tensors import knows_bases

from ..replay import check_replayable, check_ties
from ..steps import check_steps

MAX_IMAGES = 4096
_FEWER = "Capture fewer images with --max-examples, or make fewer with --examples"
_PIXEL_COPIES = 30
"""A guess, its gradients, Adam's moments and the terms of the prior."""
_ACTIVATION_COPIES = 4
"""The forward pass, the backward pass, and the derivatives of both."""
_WEIGHT_COPIES = 4
"""For each step that autograd holds: the weights, their gradient, and the derivatives of both."""
_LARGEST_REAL_PROBE = 2**20


class Footprint:
    """The memory of a search for a message's images. Raises `InputError` if none would fit.

    Attributes:
        activations: How many numbers autograd keeps for one image.
    """

    def __init__(self, observation: Observation, inputs: ImageInput) -> None:
        if inputs.count > MAX_IMAGES:
            raise InputError(
                f"The message holds {inputs.count:,} images, and an attack takes up to "
                f"{MAX_IMAGES:,}. {_FEWER}."
            )
        check_steps(observation)
        check_replayable(observation.model)
        self._shape, self._like = inputs.shape, next(observation.model.parameters())
        self._weights = sum(tensor.numel() for tensor in observation.update.values())
        self.activations = 0
        self.check(inputs.count)  # The pixels alone first, since the probe is made of them.
        self.activations = _activations(observation.model, inputs)
        self.check(inputs.count)

    def check(self, count: int, passes: int = 1, steps: int = 1, more_copies: int = 0) -> None:
        """Raise `InputError` unless such a search fits.

        Args:
            count: Its images.
            passes: How often each goes through the model in what autograd holds at once.
            steps: How many gradients of the weights that holds.
            more_copies: Of the pixels, beyond those that any search keeps.
        """
        each = (_PIXEL_COPIES + more_copies) * math.prod(self._shape)
        each += _ACTIVATION_COPIES * passes * self.activations
        check_memory(
            max(self._like.element_size(), 4)
            * (count * each + _WEIGHT_COPIES * steps * self._weights),
            f"An attack on {count:,} images of shape {'x'.join(map(str, self._shape))}",
            f"{_FEWER}, or use a smaller --shape" + (" or fewer --epochs." if passes > 1 else "."),
            self._like.device,
        )


def _activations(model: nn.Module, inputs: ImageInput) -> int:
    """How many numbers autograd keeps for one image. 0 if the model fails, which others report."""
    like = next(model.parameters())
    # The meta device allocates nothing, but is slow to start and cannot run every model.
    is_large = math.prod(inputs.shape) > _LARGEST_REAL_PROBE
    for device in ("meta", like.device) if is_large else (like.device,):
        try:
            batch = torch.zeros(2, *inputs.shape, dtype=like.dtype, device=device)
            own = copy_model(model).to(device)
            kept = _kept_by(own, batch)
        except (RuntimeError, ValueError):
            continue
        if device != "meta":
            check_ties(own, batch.detach().clone())
        return kept // len(batch)
    return 0


@torch.enable_grad()
def _kept_by(model: nn.Module, batch: Tensor) -> int:
    sizes = []

    def count(tensor: Tensor) -> None:
        owner = base_of(tensor) if knows_bases() else tensor
        sizes.append(0 if isinstance(owner, nn.Parameter) else tensor.numel())

    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: batch):
        model(batch.requires_grad_().clone())
    return sum(sizes)
