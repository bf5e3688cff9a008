"""Reptile: move the starting weights towards the adapted ones."""

import torch

from .learner import MetaLearner, Outcome
from .task_loss import TaskLoss


class Reptile(MetaLearner):
    """The meta-gradient is `θ - φ`, where `φ` are the weights after adapting on the support set.

    An outer SGD rate of ε is the paper's `θ += ε * (φ - θ)`. The queries only give the loss that
    `backward` returns. Memory does not grow with the steps. `MetaLearner` describes the arguments.

    Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", 2018.
    """

    def _differentiates_steps(self) -> bool:
        return False

    def _outcome(self, task: TaskLoss) -> Outcome:
        if self.steps == 0:
            raise ValueError("Reptile needs at least 1 step: with none its meta-gradient is zero.")
        start = self._start()
        with torch.no_grad():
            adapted = self._adapted(task, self.steps)
            moves = {name: task.total(start[name] - adapted[name]) for name in start}
            loss = task.query_loss(adapted)
        return Outcome.of_gradient(start, moves, loss)
