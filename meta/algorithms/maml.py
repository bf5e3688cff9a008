"""Model-agnostic meta-learning, to second or first order."""

from typing import Unpack

import torch
from torch import nn

from ..params import LossFunction, Params
from .learner import MetaLearner, Options, Outcome
from .low_rank import LowRankSGD
from .task_loss import TaskLoss


class MAML(MetaLearner):
    """Minimises the query loss after adapting: `L_query(θ - lr * ∇L_support(θ))`.

    The meta-gradient is the gradient of that loss by the starting weights `θ`, through the inner
    steps. Its memory grows with their number.

    Beware of comparing it with MAML written by hand as `vmap` over `grad` of
    `torch.func.functional_call`. In torch 2.14.1, that has a wrong meta-gradient when the inner
    loop steps the scale of a BatchNorm, InstanceNorm or LayerNorm. Under `vmap`, the scale's
    gradient `Σ grad * (x - mean) / std` treats `mean` and `std` as constants, so its value is right
    but its derivative is not, and nothing raises. Central differences agree with this class, and
    with the same loop without `vmap` or on `meta.functional_forward`. So do higher and torchopt.

    Args:
        first_order: Use the query gradient at the adapted weights as the meta-gradient. Memory
            then does not grow with the steps.

    `MetaLearner` describes the other arguments and the methods.

    Examples:
        >>> import torch, meta
        >>> maml = meta.MAML(torch.nn.Linear(1, 1), torch.nn.functional.mse_loss, lr=0.1, steps=1)
        >>> outer = torch.optim.Adam(maml.parameters())
        >>> x = torch.randn(8, 10, 1)  # 8 tasks of 10 points
        >>> loss = maml.backward((x[:, :5], x[:, :5].sin()), (x[:, 5:], x[:, 5:].sin()))
        >>> outer.step()

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning", 2017.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        first_order: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, loss_fn, lr=lr, steps=steps, **options)
        self.first_order = first_order

    def _differentiates_steps(self) -> bool:
        return not self.first_order

    def _outcome(self, task: TaskLoss) -> Outcome:
        if low_rank := self._low_rank(task):
            loss = low_rank.query_loss(self.first_order)
            return Outcome(loss, loss)
        with torch.set_grad_enabled(not self.first_order):
            adapted = self._adapted(task, self.steps)
        return self._on_queries(task, self._start(), adapted)

    def _on_queries(self, task: TaskLoss, start: Params, adapted: Params) -> Outcome:
        if self.first_order:
            # Adding a zero that depends on the start hands the query gradient straight back to it.
            adapted = {n: adapted[n].detach() + (p - p.detach()) for n, p in start.items()}
        loss = task.query_loss(adapted)
        return Outcome(loss, loss)

    def _low_rank(self, task: TaskLoss) -> LowRankSGD | None:
        # A compiled step is tuned for the general form, and a subclass may adapt in its own way.
        if self._compiled is not None or type(self)._adapted is not MetaLearner._adapted:
            return None
        return LowRankSGD.of(task, self._start(), self._optimizer(), self.steps)
