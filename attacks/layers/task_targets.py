"""The targets that explain the errors at a model's outputs, in the form that a `Task` has them."""

from typing import Any

from torch import Tensor

from harness.tasks.task import Task
from meta.internals import pytree
from meta.params import LossFunction

from ..images.targets import explaining_targets


def targets_for(
    loss_fn: LossFunction, outputs: Any, errors: Tensor, mismatch: float
) -> Tensor | None:
    """As `explaining_targets`. A task's classes are whole numbers, and one target is no row."""
    if not isinstance(loss_fn, Task):
        return explaining_targets(loss_fn, outputs, errors, mismatch)
    if loss_fn.has_classes and errors.shape[1] == 1:
        return (errors[:, 0] < 0).long()
    # A target in the millions, scaled for training, is lost in single precision.
    wide = pytree.tree_map_only(Tensor, _widened, outputs)
    targets = explaining_targets(loss_fn, wide, errors.double(), mismatch)
    if targets is None or not targets.is_floating_point():
        return targets
    return targets.to(errors).squeeze(-1) if targets.dim() > 1 else targets.to(errors)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor
