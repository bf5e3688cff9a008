"""The terms that steps are made of. Each keeps the gradient of a setting that is a tensor."""

import torch
from torch import Tensor

from .settings import Scalar, is_off


def descend(weight: Tensor, direction: Tensor, lr: Scalar) -> Tensor:
    if isinstance(lr, Tensor):
        return weight - lr * direction
    return torch.add(weight, direction, alpha=-lr)


def plus(base: Tensor, factor: Scalar, term: Tensor) -> Tensor:
    # `alpha` would read a tensor as a plain number, and drop its gradient.
    if isinstance(factor, Tensor):
        return base + factor * term
    return torch.add(base, term, alpha=factor)


def with_decay(grad: Tensor, weight: Tensor, decay: Scalar) -> Tensor:
    return grad if is_off(decay) else plus(grad, decay, weight)


def shrink(weight: Tensor, lr: Scalar, decay: Scalar) -> Tensor:
    return weight if is_off(decay) else weight * (1 - lr * decay)


def moving_average(average: Tensor | None, value: Tensor, beta: Scalar) -> Tensor:
    fresh = (1 - beta) * value
    return fresh if average is None else plus(fresh, beta, average)


def safe_sqrt(value: Tensor) -> Tensor:
    """A root with slope 0 at 0, where one infinite slope would turn a meta-gradient to NaN."""
    zero = value == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, value).sqrt())
