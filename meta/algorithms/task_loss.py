"""A model's outputs, loss and gradient on one task, or on a stack of tasks at once.

Only forward passes run under `vmap`. Each task has its own copy of the weights, so plain autograd
on the summed loss gives every task its own gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import forward_on
from ..ops.batch_norm import by_batch_statistics, by_running_statistics, normalizing_with
from ..ops.dispatch import map_tasks
from ..ops.layout import free_layout
from ..params import Batch, LossFunction, Params
from ..rules import gradient
from .statistics import SupportStatistics, by_own_statistics
from .tasks import Chunk


class TaskLoss:
    """The gradient rule for a chunk of tasks. Losses are summed over its tasks."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, chunk: Chunk, batch_norm: str
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self.chunk = chunk
        self.batch_norm = batch_norm
        self._forward = partial(forward_on, model)

    def __call__(self, params: Params, batch: Batch) -> Params:
        return gradient(lambda free: self.loss(free, batch), params)

    def spread(self, shared: Params) -> Params:
        """Give each task a view of the shared tensors."""
        if not self.chunk.stacked:
            return dict(shared)
        count = len(self.chunk.positions)
        return {name: laid_out(value).expand(count, *value.shape) for name, value in shared.items()}

    def total(self, value: Tensor) -> Tensor:
        """Sum over the tasks."""
        return value.sum(0) if self.chunk.stacked else value

    def each(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` on each task's part of `args`."""
        if not self.chunk.stacked:
            return function(*args)
        with free_layout():
            return map_tasks(function, len(self.chunk.positions), args)

    def loss(self, params: Params, batch: Batch) -> Tensor:
        return self._summed_loss(params, batch, None, {})[0]

    def loss_of(self, outputs: Any, targets: Any) -> Tensor:
        return self.total(self.each(self._scalar_loss, outputs, targets))

    def query_loss(self, params: Params) -> Tensor:
        return self.tracked_query_loss(params, {})[0]

    def tracked_query_loss(self, params: Params, running: Params) -> tuple[Tensor, Params]:
        """The query loss, and each task's `running` statistics moved towards its queries'."""
        running = {name: value.clone() for name, value in running.items()}
        return self._summed_loss(params, self.chunk.query, self._reference(), running)

    def query_outputs(self, params: Params, running: Params | None = None) -> Any:
        """The outputs on the queries, normalised by the `running` statistics if there are any."""

        def one_task(params: Params, inputs: Any, reference: Any, running: Params) -> Any:
            if not running:
                return self._outputs(params, inputs, reference)
            with normalizing_with(by_running_statistics):
                return self._forward(params, inputs, buffers=running)

        return self.each(one_task, params, self.chunk.query[0], self._reference(), running or {})

    def _reference(self) -> Any:
        """The inputs whose statistics normalise the queries, if not the queries' own."""
        # Whatever the model's layers are, since it may call F.batch_norm itself.
        return self.chunk.support[0] if self.batch_norm == "inductive" else None

    def _summed_loss(
        self, params: Params, batch: Batch, reference: Any, running: Params
    ) -> tuple[Tensor, Params]:
        def one_task(params: Params, batch: Batch, reference: Any, running: Params) -> Any:
            moved = dict(running)
            if running:
                with normalizing_with(by_batch_statistics):
                    outputs = self._forward(params, batch[0], buffers=moved)
            else:
                outputs = self._outputs(params, batch[0], reference)
            return self._scalar_loss(outputs, batch[1]), {name: moved[name] for name in running}

        losses, moved = self.each(one_task, params, batch, reference, running)
        return self.total(losses), moved

    def _scalar_loss(self, outputs: Any, targets: Any) -> Tensor:
        loss = self.loss_fn(outputs, targets)
        if loss.dim():
            raise ValueError(f"loss_fn must return a scalar, not shape {tuple(loss.shape)}.")
        return loss

    def _outputs(self, params: Params, inputs: Any, reference: Any) -> Any:
        if reference is None:
            frozen = self.batch_norm == "frozen"
            with normalizing_with(by_running_statistics if frozen else by_own_statistics):
                return self._forward(params, inputs)
        statistics = SupportStatistics()
        with normalizing_with(statistics.record):
            self._forward(params, reference)
        with normalizing_with(statistics.apply):
            outputs = self._forward(params, inputs)
        statistics.require_all_applied()
        return outputs


def laid_out(weight: Tensor) -> Tensor:
    """A weight in the order that its gradients will come in, so that steps on it vectorise."""
    if weight.dim() == 2:
        return weight.t().contiguous().t()
    is_kernel = weight.dim() == 4 and weight.is_cpu
    return weight.contiguous(memory_format=torch.channels_last) if is_kernel else weight
