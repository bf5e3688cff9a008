"""Turn what a layer took back into the images that it came from."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from meta.internals import BatchNorm

from ..attack import Budget
from ..replay import without_randomness
from .matching.priors import balancing_weight, roughness_gradient
from .matching.pyramid import PyramidAdam
from .soft_pooling import SoftPooling

ITERATIONS = 200
_TOGETHER = 16
_RATE = 0.3
_BALANCE = 1.5, 0.3
"""The prior's pull beside the features', at the first step and at the last."""
_TEMPERATURE = 2.0, 0.02
_SOFT_UNTIL = 0.8


class Inverted(NamedTuple):
    """Images, and whether Ctrl-C came."""

    pixels: Tensor
    interrupted: bool


def invert_features(
    model: nn.Module,
    layer: str,
    features: Tensor,
    inputs: ImageInput,
    budget: Budget,
    iterations: int = ITERATIONS,
) -> Inverted:
    """For each row of `features`, the image for which the module `layer` of `model` takes it.

    Adam descends on the squared error and total variation, from grey. It needs only first
    derivatives of the layers before `layer`, and no randomness. `budget` may end the descent
    before its `iterations`, and shortens the schedule.
    """
    front = _Front(model, layer, inputs)
    features = features.detach().flatten(1).to(front.like)
    pixels = torch.full((len(features), *inputs.shape), 0.5).to(front.like)
    # A batch norm in train mode makes each image's features depend on all the others.
    is_coupled = any(isinstance(m, BatchNorm) and m.training for m in model.modules())
    size = max(len(features), 1) if is_coupled else _TOGETHER
    try:
        for start in range(0, len(features), size):
            part = slice(start, start + size)
            done, share = start / len(features), len(features[part]) / len(features)
            pace = _pace(budget, iterations, done, share)
            _descend(front, features[part], pixels[part], pace)
    except KeyboardInterrupt:
        return Inverted(pixels.cpu(), True)
    return Inverted(pixels.cpu(), False)


def _pace(budget: Budget, iterations: int, done: float, share: float) -> Iterator[float]:
    """The progress before each step of a part of the work, which gets its share of the time."""
    start = budget.elapsed()
    allowed = (budget.seconds - start) * share / (1 - done) if budget.seconds else math.inf
    for step in range(iterations):
        spent = (budget.elapsed() - start) / allowed if allowed > 0 else 1.0
        if spent * (step + 1) / max(step, 1) >= 1:  # The next step would end too late.
            return
        progress = max(step / iterations, spent)
        budget.report(done + share * progress)
        yield progress


@torch.enable_grad()
def _descend(front: "_Front", features: Tensor, pixels: Tensor, pace: Iterator[float]) -> None:
    """Improves `pixels` in place, so that an interruption loses nothing."""
    adam, lengths = PyramidAdam(pixels), features.norm(dim=1).clamp(min=1e-30)
    for progress in pace:
        guess = pixels.detach().requires_grad_()
        temperature = _between(*_TEMPERATURE, progress) if progress < _SOFT_UNTIL else None
        with SoftPooling(temperature):
            found = front(guess)
        if found.shape != features.shape:
            raise InputError(
                f"The layer takes {found.shape[1]:,} numbers for each image, and the features "
                f"have {features.shape[1]:,}."
            )
        missed = (found.detach() - features) / lengths[:, None]
        (fit,) = torch.autograd.grad(found, guess, missed / lengths[:, None])
        prior = roughness_gradient(pixels)
        weights = torch.vmap(balancing_weight, (0, 0, None))(
            fit, prior, _between(*_BALANCE, progress)
        )
        step = adam.direction(fit + weights.view(-1, 1, 1, 1) * prior, coarse=1 - progress)
        pixels.add_(step, alpha=_RATE * (1.01 - progress)).clamp_(0, 1)


def _between(first: float, last: float, progress: float) -> float:
    return first * (last / first) ** progress


class _Reached(Exception):
    """Ends a forward pass at the layer."""


class _Front:
    """The part of a model that lies before one of its modules."""

    def __init__(self, model: nn.Module, layer: str, inputs: ImageInput) -> None:
        self._model = without_randomness(copy_model(model)).requires_grad_(False)
        self._model.get_submodule(layer).register_forward_pre_hook(self._stop, with_kwargs=True)
        self._layer, self._inputs = layer, inputs
        self.like = next(model.parameters()).detach()
        # Convolutions and pooling are faster with channels last, though a model's `view` may fail.
        self._layout = torch.channels_last
        try:
            self(self.like.new_zeros(2, *inputs.shape))
        except RuntimeError:
            self._layout = torch.contiguous_format

    def __call__(self, pixels: Tensor) -> Tensor:
        try:
            self._model(self._inputs.normalise(pixels).clone(memory_format=self._layout))
        except _Reached as reached:
            return reached.args[0].reshape(len(pixels), -1)
        raise InputError(f"The model never calls its module {self._layer!r}.")

    @staticmethod
    def _stop(module: nn.Module, args: Any, kwargs: Any) -> None:
        raise _Reached((*args, *kwargs.values())[0])
