"""MAML++: rates and BatchNorm statistics for each step, and a loss at every step."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from ..internals import BatchNorm
from ..loop import unroll
from ..params import LossFunction, Params
from .learner import MetaLearner, Options, Outcome, require_count
from .rates import LearnedRates, flat_name
from .task_loss import TaskLoss


class MAMLPlusPlus(MetaLearner):
    """MAML with a learned rate for each parameter and step, and the loss `Σ wᵢ L_query(φᵢ)`.

    `learner.rates[name]` holds a parameter's rates. Steps past the last reuse its rate.

    With `batch_norm="running"`, the default, training is transductive and keeps running query
    statistics for each step. `predict` normalises by those, so that no query sees another.

    Unlike in the paper, BatchNorm's weights and biases adapt like other parameters instead of being
    learned for each step, and the meta-gradient is always of the second order.

    Args:
        step_weights: The weight of the query loss after each step, equal by default. The paper
            anneals them towards the last step: assign `learner.step_weights` to do so.

    `MetaLearner` describes the other arguments. `backward` returns the last step's query loss.

    Antoniou, Edwards and Storkey, "How to train your MAML", 2019.
    """

    batch_norm_modes = ("running", *MetaLearner.batch_norm_modes)

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        step_weights: Sequence[float] | None = None,
        **options: Unpack[Options],
    ) -> None:
        require_count("steps", steps, least=1)
        options.setdefault("batch_norm", "running")
        super().__init__(model, loss_fn, lr=lr, steps=steps, **options)
        self.rates = LearnedRates(
            {n: p.real.new_full((steps,), lr) for n, p in self._start().items()}
        )
        weights = [1 / steps] * steps if step_weights is None else step_weights
        stored = torch.zeros(steps, dtype=torch.float64, device="cpu")
        device = next(self.rates.parameters()).device
        self.register_buffer("_step_weights", _movable(stored, lambda x: x.to(device)).to(device))
        self.step_weights = weights

        # Row i of each buffer belongs to the weights after i steps.
        self._statistics = _running_statistics(model) if self.batch_norm == "running" else []
        for name in self._statistics:
            self.register_buffer(flat_name(name), model.get_buffer(name).repeat(steps + 1, 1))

    @property
    def step_weights(self) -> Sequence[float]:
        return tuple(self.get_buffer("_step_weights").tolist())

    @step_weights.setter
    def step_weights(self, weights: Sequence[float]) -> None:
        valid = all(0 <= weight < math.inf for weight in weights) and any(weights)
        if len(weights) != self.steps or not valid:
            raise ValueError(
                f"step_weights must be {self.steps} finite numbers of at least 0, not all 0, "
                f"but is {list(weights)}."
            )
        # In a buffer, they are saved with the state, and annealing them compiles nothing anew.
        stored = self.get_buffer("_step_weights")
        stored.copy_(torch.as_tensor(weights, dtype=stored.dtype))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._step_weights = _movable(self.get_buffer("_step_weights"), fn)
        return super()._apply(fn, recurse)

    def _outcome(self, task: TaskLoss) -> Outcome:
        losses, moved = [], []
        for step, weights in enumerate(self._trajectory(task, self.steps)):
            if step == 0 and not self._statistics:
                continue
            before = task.spread(self._statistics_after(step))
            with torch.set_grad_enabled(step > 0):
                loss, after = task.tracked_query_loss(weights, before)
            moved.append(after)
            if step > 0:
                losses.append(loss)
        objective = (torch.stack(losses) * self.get_buffer("_step_weights")).sum()
        buffers = {
            flat_name(name): torch.stack([task.total(after[name]) for after in moved])
            for name in self._statistics
        }
        return Outcome(objective, losses[-1], buffers)

    def _adapted(self, task: TaskLoss, steps: int) -> Params:
        for weights in self._trajectory(task, steps):
            last = weights
        return last

    def _predicted(self, task: TaskLoss, steps: int) -> Any:
        statistics = task.spread(self._statistics_after(min(steps, self.steps)))
        return task.query_outputs(self._adapted(task, steps), statistics)

    def _trajectory(self, task: TaskLoss, steps: int) -> Iterator[Params]:
        """The weights before the first step, and after each."""
        if self.steps != len(self.get_buffer("_step_weights")):
            raise ValueError("MAMLPlusPlus has rates for each step, so its steps cannot change.")
        start, rates = task.spread(self._start()), self.rates.by_name()
        rows = (min(step, self.steps - 1) for step in range(steps))
        optimizers = (self.inner({n: rate[row] for n, rate in rates.items()}) for row in rows)
        yield start
        yield from unroll(task, start, ((task.chunk.support, each) for each in optimizers))

    def _statistics_after(self, step: int) -> Params:
        return {name: self.get_buffer(flat_name(name))[step] for name in self._statistics}


def _movable(weights: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """`weights`, in float32 if `move` goes to a device with no float64, such as MPS."""
    try:
        move(weights)
    except TypeError:
        return weights.float()
    return weights


def _running_statistics(model: nn.Module) -> list[str]:
    names = []
    for prefix, layer in model.named_modules():
        if not isinstance(layer, BatchNorm):
            continue
        if not layer.track_running_stats or layer.momentum is None:
            raise ValueError(
                f'batch_norm="running" needs a momentum and running statistics in {prefix!r}. '
                'Set them, or choose "transductive" or "inductive".'
            )
        names += [f"{prefix}.{name}".lstrip(".") for name in ("running_mean", "running_var")]
    return names
