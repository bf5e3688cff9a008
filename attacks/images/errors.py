"""Optimise each example's error, the loss's gradient by the outputs, in place of its label.

A gradient depends on the loss and the labels through those errors alone. So a loss that is
linear in the outputs, with them as its targets, stands for any loss, label format and set of heads.
It also cuts the path from pixels through the prediction, which traps matching on a trained model.
"""

from typing import Any

import torch
from torch import Tensor

from harness.core.errors import InputError
from meta.internals import pytree
from meta.params import LossFunction


def heads_of(outputs: Any, count: int) -> list[Tensor]:
    """The model's outputs that hold a row for each example."""
    heads = [leaf for leaf in pytree.tree_leaves(outputs) if _is_head(leaf, count)]
    if not heads:
        raise InputError(f"No output of the model has a row for each of its {count} inputs.")
    return heads


def has_batch_outputs(outputs: Any, count: int) -> bool:
    """Whether the model also returns something for the whole batch, such as an auxiliary loss."""
    leaves = (leaf for leaf in pytree.tree_leaves(outputs) if isinstance(leaf, Tensor))
    return any(leaf.is_floating_point() and not _is_head(leaf, count) for leaf in leaves)


def joined(heads: list[Tensor]) -> Tensor:
    rows = [head.reshape(len(head), -1) for head in heads]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def linear_loss(outputs: Any, errors: Tensor) -> Tensor:
    return (joined(heads_of(outputs, len(errors))) * errors).sum() / len(errors)


@torch.enable_grad()
def errors_under(loss_fn: LossFunction, outputs: Any, targets: Tensor) -> Tensor:
    """The errors with which `linear_loss` has the gradient of `loss_fn`."""
    count = len(targets)
    outputs = pytree.tree_map(
        lambda leaf: leaf.detach().requires_grad_() if _is_head(leaf, count) else leaf, outputs
    )
    grads = torch.autograd.grad(
        loss_fn(outputs, targets),
        heads_of(outputs, count),
        create_graph=targets.requires_grad,
        materialize_grads=True,
    )
    return count * joined(list(grads))


def _is_head(leaf: Any, count: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape[:1] == (count,)
