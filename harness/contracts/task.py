"""The contract of a `Task`."""

from typing import Any

import torch
from torch import Tensor

from meta.internals.pytree import tree_map_only

from ..tasks.task import TASKS, Task
from .promises import check_settings, promise


def check_task(task: Task, outputs: Any, targets: Tensor) -> None:
    """Check that a task's loss is one finite, differentiable number, and that its metrics work.

    `outputs` are a model's for a batch of several examples, and `targets` are that batch's.
    """
    check_settings(TASKS, task)
    leaves: list[Tensor] = []

    def leaf(tensor: Tensor) -> Tensor:
        leaves.append(tensor.detach().clone().requires_grad_(tensor.is_floating_point()))
        return leaves[-1]

    outputs, given = tree_map_only(Tensor, leaf, outputs), targets.clone()
    loss = task.loss(outputs, targets)
    promise(loss.dim() == 0 and loss.isfinite(), "The loss must be one finite number.")
    promise(loss.requires_grad, "The loss must be differentiable by the outputs.")
    promise(targets.equal(given), "The loss must leave the targets as they are.")
    promise(
        task.loss_fn(outputs, targets).allclose(loss), "loss_fn must be the same function as loss."
    )

    def twice(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor]) if tensor.shape[:1] == targets.shape[:1] else tensor

    doubled = task.loss(tree_map_only(Tensor, twice, outputs), twice(targets))
    promise(
        doubled.allclose(loss, 1e-4),
        "The loss must be a mean over the batch: it changed when each example was repeated.",
    )

    predictions = task.predictions(outputs)
    promise(
        isinstance(predictions, Tensor) and len(predictions) == len(targets),
        "The predictions must be a tensor with a row for each example.",
    )
    metrics = task.metrics(predictions.detach(), targets)
    promise(
        all(isinstance(name, str) and isinstance(v, int | float) for name, v in metrics.items()),
        "The metrics must be plain numbers, by name.",
    )
    flipped = task.metrics(predictions.detach().flip(0), targets.flip(0))
    values = torch.tensor([list(metrics.values()), list(flipped.values())], dtype=torch.float64)
    promise(
        torch.allclose(values[0], values[1], 1e-4, equal_nan=True),
        "The metrics must not depend on the order of the examples.",
    )
