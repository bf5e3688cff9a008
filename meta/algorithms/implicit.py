"""Implicit MAML: differentiate the inner loop's solution, not its path."""

import math
from collections.abc import Callable
from itertools import repeat
from typing import Unpack

import torch
from torch import Tensor, nn

from ..loop import adapt
from ..optim import Optimizer
from ..params import Batch, LossFunction, Params
from ..rules import gradient
from .learner import MetaLearner, Options, Outcome, require_count
from .task_loss import TaskLoss


class ImplicitMAML(MetaLearner):
    """Adapts on `L_support(φ) + strength / 2 * |φ - θ|²`. Memory does not grow with the steps.

    The meta-gradient is `(I + H / strength)⁻¹ ∇L_query(φ)`, with `H` the support loss's Hessian
    at `φ`. It is exact as far as the inner loop has converged, so take enough steps.

    It refuses an inner optimizer with weight decay, or with a group that is not stepped.

    Args:
        strength: How hard the adapted weights are pulled to the starting ones.
        cg_steps: Conjugate-gradient iterations for that inverse. A task stops early where its
            curvature is not positive, and keeps the solution so far.

    `MetaLearner` describes the other arguments.

    Rajeswaran, Finn, Kakade and Levine, "Meta-Learning with Implicit Gradients", 2019.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction,
        *,
        lr: float,
        steps: int,
        strength: float = 1.0,
        cg_steps: int = 5,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(model, loss_fn, lr=lr, steps=steps, **options)
        if not 0 < strength < math.inf:
            raise ValueError(f"strength must be above 0 and finite, not {strength}.")
        _require_plain_descent(self._optimizer(), steps)
        self.strength = strength
        self.cg_steps = require_count("cg_steps", cg_steps, least=1)

    def _adapted(self, task: TaskLoss, steps: int) -> Params:
        start = task.spread(self._start())

        def proximal(params: Params, batch: Batch) -> Params:
            grads = task(params, batch)
            return {
                n: g.to_dense() + self.strength * (params[n] - start[n]) for n, g in grads.items()
            }

        return adapt(proximal, start, repeat(task.chunk.support, steps), self._optimizer())

    def _differentiates_steps(self) -> bool:
        return False

    def _outcome(self, task: TaskLoss) -> Outcome:
        with torch.no_grad():
            adapted = self._adapted(task, self.steps)
        adapted = {name: value.detach().requires_grad_() for name, value in adapted.items()}
        loss = task.query_loss(adapted)
        target = _pull_back([loss], [torch.ones_like(loss)], adapted, keep=False)
        grads = gradient(lambda params: task.loss(params, task.chunk.support), adapted)
        grads = {name: grad for name, grad in grads.items() if grad.requires_grad}

        def curvature(vector: Params) -> Params:
            weights = [vector[name] for name in grads]
            product = _pull_back(list(grads.values()), weights, adapted, keep=True)
            return {
                name: value + product[name] / self.strength if name in product else value
                for name, value in vector.items()
            }

        target = {name: torch.zeros_like(grad) for name, grad in grads.items()} | target
        solution = _conjugate_gradient(curvature, target, self.cg_steps, int(task.chunk.stacked))
        totals = {name: task.total(value) for name, value in solution.items()}
        return Outcome.of_gradient(self._start(), totals, loss)


def _require_plain_descent(optimizer: Optimizer, steps: int) -> None:
    for member in optimizer._members(steps):
        if member is None:
            raise ValueError(
                "ImplicitMAML cannot take a frozen group: its meta-gradient assumes that every "
                "weight adapts. Freeze them in the model, with requires_grad_(False)."
            )
        if isinstance(member.weight_decay, Tensor) or member.weight_decay:
            raise ValueError(
                "ImplicitMAML cannot take an inner weight_decay: it moves the solution that the "
                "meta-gradient assumes. Use strength to regularise."
            )


def _pull_back(outputs: list[Tensor], weights: list[Tensor], params: Params, keep: bool) -> Params:
    if not outputs:
        return {}
    grads = torch.autograd.grad(
        outputs, list(params.values()), weights, retain_graph=keep, allow_unused=True
    )
    return {n: g.to_dense() for n, g in zip(params, grads, strict=True) if g is not None}


def _conjugate_gradient(
    operator: Callable[[Params], Params], target: Params, steps: int, task_dims: int
) -> Params:
    """Solve `operator(x) = target` for each task on its own, from the first-order `x = target`."""

    def dot(left: Params, right: Params) -> Tensor:
        products = ((left[name].conj() * right[name]).real for name in left)
        return torch.stack([x.reshape(*x.shape[:task_dims], -1).sum(-1) for x in products]).sum(0)

    def plus(base: Params, factor: Tensor, other: Params) -> Params:
        shapes = {n: factor.shape + (1,) * (x.dim() - task_dims) for n, x in base.items()}
        return {n: torch.addcmul(x, factor.view(shapes[n]), other[n]) for n, x in base.items()}

    solution = target
    direction = residual = {name: target[name] - x for name, x in operator(target).items()}
    error = dot(residual, residual)
    active = torch.ones_like(error, dtype=torch.bool)
    for _ in range(steps):
        image = operator(direction)
        bend = dot(direction, image)
        active = active & (bend > 0) & (error > 0)
        length = torch.where(active, error / bend, 0.0)
        solution, residual = plus(solution, length, direction), plus(residual, -length, image)
        previous, error = error, dot(residual, residual)
        direction = plus(residual, torch.where(active, error / previous, 0.0), direction)
    return solution
