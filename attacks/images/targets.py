"""Find out by trial what targets a loss takes, and solve for those that explain given errors.

A loss counts as cross-entropy if it has the same gradient. Under any other loss, the attack first
finds each example's error at the model's outputs. It then offers the loss targets of several kinds
and shapes, and returns those that give the nearest errors. `Reconstruction.labels` then holds:

- integers, if the loss takes a class, or a class for each of several heads.
- 0s and 1s, if it takes probabilities, unless the fit is close enough to show soft labels. With one
  output, the batch's share of 1s is read before the search.
- real numbers, if it takes those. They are rounded to 0 and 1 only if that changes the errors by
  under 5%. Absolute error tells only on which side of the output a target lay.
- the value -1 for each image, if none of these fits. The images are still rebuilt.

A model with one output gives far fewer equations than one with ten, so a batch comes back less
clearly.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from harness.tasks.regression import Regression
from harness.tasks.task import Task
from meta.internals import pytree
from meta.params import LossFunction

from .errors import errors_under, heads_of

_MOST_TRIED_CLASSES = 256
_ROUNDING = 0.01
_MOST_DOUBT_OF_REALS = 0.05
"""Where a loss takes any real number, 0 and 1 are no likelier than their neighbours."""


def is_cross_entropy(loss_fn: LossFunction, classes: int, like: Tensor) -> bool:
    """Whether the loss has the gradient of mean cross-entropy, as `nn.CrossEntropyLoss()` does."""
    if loss_fn is cross_entropy:
        return True
    count = min(classes, _MOST_TRIED_CLASSES)
    logits = torch.randn(count, classes, generator=torch.Generator().manual_seed(0)).to(like)
    labels = torch.linspace(0, classes - 1, count).round().long().to(like.device)
    with _offering():
        own, plain = (errors_under(loss, logits, labels) for loss in (loss_fn, cross_entropy))
        return classes > 1 and torch.allclose(own, plain, atol=1e-5)
    return False


def binary_labels(loss_fn: LossFunction, outputs: Any, count: int) -> Tensor | None:
    """The labels 0 and 1 as the loss takes them, if it classifies by the model's one output."""
    ends = torch.arange(2).to(heads_of(outputs, count)[0])
    if _takes_classes(loss_fn):
        return ends.long()
    for shape in ((1,), ()):
        with _offering():
            labels = ends.new_ones(count, *shape)
            errors_under(loss_fn, outputs, labels)
            return ends.view(2, *shape) if _takes_probabilities(loss_fn, outputs, labels) else None
    return None


def explaining_targets(
    loss_fn: LossFunction, outputs: Any, errors: Tensor, mismatch: float
) -> Tensor | None:
    """Of the targets that `loss_fn` accepts, those that give the nearest errors to `errors`.

    Real numbers always fit a little better than the labels that they blur. So labels win wherever
    they miss by no more than the errors may be wrong.

    Args:
        loss_fn: The client's loss.
        outputs: The model's, on the rebuilt images.
        errors: A row for each image.
        mismatch: Of the guess that these errors belong to.

    Returns:
        None if the loss accepts none of the kinds above.
    """
    doubt = _ROUNDING + 2 * math.sqrt(2 * max(mismatch, 0))
    best, least = None, math.inf
    for targets, allowance in _candidates(loss_fn, outputs, errors, doubt):
        with _offering():
            missed = (errors_under(loss_fn, outputs, targets) - errors).norm() / errors.norm()
            # Of those that fit alike, the first has the likelier shape.
            if (distance := float(missed) - allowance) < least - 1e-4:
                best, least = targets, distance
    return best


def _candidates(
    loss_fn: LossFunction, outputs: Any, errors: Tensor, doubt: float
) -> Iterator[tuple[Tensor, float]]:
    """Targets to try, each with the fraction of the errors by which it may miss."""
    heads = heads_of(outputs, len(errors))
    parts = errors.split([head[0].numel() for head in heads], 1)
    shaped = [part.reshape(head.shape) for part, head in zip(parts, heads, strict=True)]
    classes = [part.argmin(1) for part in shaped if part.dim() > 1 and part.shape[1] > 1]
    if _takes_classes(loss_fn) and errors.shape[1] == 1:
        noes = errors.new_zeros(len(errors), dtype=torch.long)
        at_zero, at_one = (errors_under(loss_fn, outputs, noes + end) for end in (0, 1))
        yield _binary((errors - at_zero) / (at_one - at_zero))[:, 0].long(), doubt
        return
    # A task that takes real numbers would take class numbers for them too.
    classes = [] if isinstance(loss_fn, Task) and not loss_fn.has_classes else classes
    yield from ((one, doubt) for one in classes)
    if len(classes) > 1 and all(one.shape == classes[0].shape for one in classes):
        yield torch.stack(classes, 1), doubt
    if loss_fn is cross_entropy or _takes_classes(loss_fn):
        return
    whole, squeezed = shaped[0].shape, shaped[0].squeeze(-1).shape
    # A task takes either, and a dataset holds one target as a number.
    order = (squeezed, whole) if isinstance(loss_fn, Task) else (whole, squeezed)
    shapes = dict.fromkeys([*order, errors.shape])
    for shape in (shape for shape in shapes if shape[:1] == errors.shape[:1]):
        found = []
        with _offering():
            zeros = errors.new_zeros(shape)
            at_zero, at_one = (errors_under(loss_fn, outputs, zeros + end) for end in (0, 1))
            # Exact for the usual losses, whose errors are linear in the targets.
            linear = ((errors - at_zero) / (at_one - at_zero))[:, : zeros[0].numel()].view(shape)
            if _takes_probabilities(loss_fn, outputs, zeros):
                found += [(_binary(linear), doubt), (linear.clamp(0, 1), 0.0)]
            else:
                found += [(_binary(linear), min(doubt, _MOST_DOUBT_OF_REALS)), (linear, 0.0)]
                # An error may tell only on which side of the output the target lies.
                beside = torch.cat([head.detach().reshape(len(head), -1) for head in heads], 1)
                start = (beside - errors / 2)[:, : zeros[0].numel()].reshape(shape)
                # A regression with a loss of its own may or may not scale its targets.
                scaled = [loss_fn.unscaled(start)] if isinstance(loss_fn, Regression) else []
                for near in (*scaled, start):
                    found += [(near, 0.0), (_fitted(loss_fn, outputs, errors, near.clone()), 0.0)]
        yield from ((targets, slack) for targets, slack in found if targets.isfinite().all())


def _takes_classes(loss_fn: LossFunction) -> bool:
    return isinstance(loss_fn, Task) and loss_fn.has_classes


def _takes_probabilities(loss_fn: LossFunction, outputs: Any, like: Tensor) -> bool:
    """Binary cross-entropy refuses a target above 1, or has no lower bound there."""
    large = pytree.tree_map_only(Tensor, lambda leaf: torch.full_like(leaf, 10), outputs)
    with _offering():
        return bool(loss_fn(large, torch.full_like(like, 2)) < 0)
    return True


def _binary(targets: Tensor) -> Tensor:
    """0s and 1s with the same sum over the examples, which an update fixes best of all."""
    ranks = targets.argsort(0, descending=True).argsort(0)
    return (ranks < targets.sum(0).round()).to(targets)


@torch.enable_grad()
def _fitted(loss_fn: LossFunction, outputs: Any, errors: Tensor, targets: Tensor) -> Tensor:
    optimizer = torch.optim.LBFGS([targets.requires_grad_()], line_search_fn="strong_wolfe")

    def distance() -> Tensor:
        missed = errors_under(loss_fn, outputs, targets) - errors
        value = missed.square().sum() / errors.square().sum()
        (targets.grad,) = torch.autograd.grad(value, targets)
        return value.detach()

    optimizer.step(distance)
    return targets.detach()


@contextmanager
def _offering() -> Iterator[None]:
    """A loss may raise anything, or warn, at targets in another format than its own."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Using a target size")
        yield
