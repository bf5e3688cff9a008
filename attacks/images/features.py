"""Turn what a layer took back into the images that it came from."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair
from torch.overrides import TorchFunctionMode

from harness.core.errors import InputError
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model

from ..attack import Budget
from ..replay import without_randomness
from .matching.adam import AdamDirections
from .matching.priors import balancing_weight, roughness_gradient

ITERATIONS = 200
_TOGETHER = 16
_RATE = 0.2
_BALANCE = 0.5, 0.2
_TEMPERATURE = 0.5, 0.015
_SOFT_UNTIL = 0.8


class Inverted(NamedTuple):
    """Images, how far each one's features are from those asked for, and whether Ctrl-C came."""

    pixels: Tensor
    misses: Tensor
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
    derivatives of the layers before `layer`, and no randomness. Misses are relative to the length
    of the row. `budget` may end the descent before its `iterations`, and shortens the schedule.
    """
    front = _Front(model, layer, inputs)
    features = features.detach().flatten(1).to(front.like)
    pixels = torch.full((len(features), *inputs.shape), 0.5).to(front.like)
    misses = torch.ones(len(features))
    # A batch norm in train mode makes each image's features depend on all the others.
    is_coupled = any(isinstance(m, _BatchNorm) and m.training for m in model.modules())
    size = max(len(features), 1) if is_coupled else _TOGETHER
    try:
        for start in range(0, len(features), size):
            part = slice(start, start + size)
            done, share = start / len(features), len(features[part]) / len(features)
            pace = _pace(budget, iterations, done, share)
            _descend(front, features[part], pixels[part], misses[part], pace)
    except KeyboardInterrupt:
        return Inverted(pixels.cpu(), misses, True)
    return Inverted(pixels.cpu(), misses, False)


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
def _descend(
    front: "_Front", features: Tensor, pixels: Tensor, misses: Tensor, pace: Iterator[float]
) -> None:
    """Improves `pixels` and `misses` in place, so that an interruption loses nothing."""
    adam, lengths = AdamDirections([pixels]), features.norm(dim=1).clamp(min=1e-30)
    for progress in pace:
        guess = pixels.detach().requires_grad_()
        temperature = _between(*_TEMPERATURE, progress) if progress < _SOFT_UNTIL else None
        with _SoftPooling(temperature):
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
        (step,) = adam([fit + weights.view(-1, 1, 1, 1) * prior])
        pixels.add_(step, alpha=_RATE * (1.01 - progress)).clamp_(0, 1)
        misses.copy_(missed.norm(dim=1))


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


class _SoftPooling(TorchFunctionMode):
    """Max pooling sends its gradient to all of a window, by a softmax. None leaves it as it is.

    Otherwise an entry that ought to be its window's largest, and is not yet, is never raised.
    """

    def __init__(self, temperature: float | None) -> None:
        super().__init__()
        self._temperature = temperature

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in (functional.max_pool2d, torch.max_pool2d) and self._temperature:
            return _soft_max_pool(self._temperature, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _soft_max_pool(
    temperature: float,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    window = [_pair(n) for n in (kernel_size, stride or kernel_size, padding, dilation)]
    return _MaxPool.apply(input, window, ceil_mode, temperature)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, taken: Tensor, window: Any, ceil_mode: bool, temperature: float
    ) -> Tensor:
        largest = functional.max_pool2d(taken, *window, ceil_mode=ceil_mode)
        ctx.save_for_backward(taken, largest)
        ctx.window, ctx.temperature = window, temperature
        return largest.clone()  # An in-place activation may follow.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        taken, largest = ctx.saved_tensors
        spread = largest.square().mean((-3, -2, -1), keepdim=True).sqrt()
        sharpness = 1 / (ctx.temperature * spread).clamp(min=1e-30)
        axes = zip(taken.shape[-2:], largest.shape[-2:], *ctx.window, strict=True)
        rows, columns = (list(_taps(*axis)) for axis in axes)
        taps = [((..., i, j), (..., y, x)) for i, y in rows for j, x in columns]
        shares, total = [], torch.zeros_like(largest)
        for source, target in taps:
            gap = (taken[source] - largest[target]).mul_(sharpness)
            shares.append(gap.clamp_(min=-30).exp_())
            total[target] += shares[-1]
        back, grad = torch.zeros_like(taken), total.reciprocal_().mul_(grad)
        for (source, target), share in zip(taps, shares, strict=True):
            back[source].addcmul_(share, grad[target])
        return back, None, None, None


def _taps(
    size: int, pooled: int, kernel: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[slice, slice]]:
    """For each place in a window along one axis: the entries there, and the windows that have one."""
    for offset in range(-padding, kernel * dilation - padding, dilation):
        first, end = max(0, -(offset // stride)), min(pooled, (size - 1 - offset) // stride + 1)
        if first < end:
            yield (
                slice(offset + first * stride, offset + (end - 1) * stride + 1, stride),
                slice(first, end),
            )
