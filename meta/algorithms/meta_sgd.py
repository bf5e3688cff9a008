"""Meta-SGD: learn an inner rate for every weight."""

from typing import Unpack

import torch
from torch import nn

from ..optim import Optimizer
from ..params import LossFunction
from .learner import MetaLearner, Options, Outcome
from .rates import LearnedRates
from .task_loss import TaskLoss


class MetaSGD(MetaLearner):
    """MAML with a learned rate for each element: `φ = θ - rates * ∇L_support(θ)`.

    The rates start at `lr`, may turn negative, and are read as `learner.rates[name]`.
    `MetaLearner` describes the arguments.

    Li, Zhou, Chen and Li, "Meta-SGD: Learning to Learn Quickly for Few-Shot Learning", 2017.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int = 1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, loss_fn, lr=lr, steps=steps, **options)
        self.rates = LearnedRates(
            {n: torch.full_like(p.real, lr) for n, p in self._start().items()}
        )

    def _optimizer(self) -> Optimizer:
        return self.inner(self.rates.by_name())

    def _outcome(self, task: TaskLoss) -> Outcome:
        loss = task.query_loss(self._adapted(task, self.steps))
        return Outcome(loss, loss)
