"""Gradient rules: what a training step follows.

A rule's result can itself be differentiated exactly when autograd is on at the call, as with
`torch.func.grad`. So the caller decides that, and one rule serves a client and its attacker.
"""

from collections.abc import Callable
from functools import cached_property
from itertools import repeat

import torch
from torch import Tensor, nn

from .inputs import forward_on
from .internals import transforms_active
from .loop import adapt
from .monkey import MetaMonkey
from .ops.dispatch import expecting_first_order
from .optim import Optimizer
from .params import Batch, LossFunction, Params


def gradient(objective: Callable[[Params], Tensor], params: Params) -> Params:
    """The partial derivatives of a scalar `objective` at `params`.

    Parameters that the objective does not use are left out, except under a `torch.func`
    transform, which gives them zeros.
    """
    if not params:
        return {}
    if transforms_active():
        return torch.func.grad(objective)(params)
    if torch.is_inference_mode_enabled():
        raise RuntimeError(
            "Gradients cannot be taken inside torch.inference_mode(). Use torch.no_grad()."
        )
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), expecting_first_order(not differentiable):
        # A fresh node for each name keeps earlier steps' uses of a tensor out of this derivative.
        probes = {
            name: p.view_as(p)
            if differentiable and p.requires_grad
            else p.detach().requires_grad_()
            for name, p in params.items()
        }
        grads = torch.autograd.grad(
            objective(probes), list(probes.values()), create_graph=differentiable, allow_unused=True
        )
    return {name: grad for name, grad in zip(probes, grads, strict=True) if grad is not None}


class LossGradient:
    """The gradient of `loss_fn(model(inputs), targets)`, for a batch `(inputs, targets)`.

    Parameters that are frozen in `model` when the rule is made get no gradient. BatchNorm follows
    the model's train or eval mode. Inputs reach the model as `MetaLearner` describes.

    Args:
        model: Any module. It is never changed.
        loss_fn: `(outputs, targets) -> scalar`.
        buffers: Where running statistics accumulate. Without it they are dropped after each call.
    """

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, buffers: Params | None = None
    ) -> None:
        self.monkey = MetaMonkey(model)
        self.loss_fn = loss_fn
        self.buffers = buffers
        named = model.named_parameters(remove_duplicate=False)
        self._fixed = {name for name, parameter in named if not parameter.requires_grad}
        self._fixed |= {name for name, _ in model.named_buffers(remove_duplicate=False)}

    @cached_property  # Not a property, so that a subclass can assign it.
    def model(self) -> nn.Module:
        return self.monkey.net

    def loss(self, params: Params, batch: Batch) -> Tensor:
        """The loss of the model with the weights `params`, on a batch `(inputs, targets)`."""
        inputs, targets = batch
        return self.loss_fn(forward_on(self.monkey.net, params, inputs, self.buffers), targets)

    def trainable(self, params: Params) -> Params:
        """The entries of `params` that get a gradient: not frozen parameters or buffers."""
        return {name: value for name, value in params.items() if name not in self._fixed}

    def __call__(self, params: Params, batch: Batch) -> Params:
        return gradient(lambda free: self.loss(params | free, batch), self.trainable(params))


class MAMLGradient:
    """The gradient of the query loss after adapting, for a batch `(support, query)`.

    First order, it is the query gradient at the adapted weights. Nothing is detached on the way,
    so its derivative by the data is still exact.

    Args:
        inner: The loss that both the adaptation and the query use.
        optimizer: Takes the adaptation steps.
        steps: How many it takes on the support batch.
        first_order: Leave out the derivative of the adaptation by the starting weights.

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning", 2017.
    """

    def __init__(
        self,
        inner: LossGradient,
        optimizer: Optimizer | torch.optim.Optimizer,
        steps: int = 1,
        first_order: bool = False,
    ) -> None:
        self.inner = inner
        self.optimizer = optimizer
        self.steps = steps
        self.first_order = first_order

    @cached_property
    def model(self) -> nn.Module:
        return self.inner.model

    def __call__(self, params: Params, batch: tuple[Batch, Batch]) -> Params:
        support, query = batch

        def adapted(start: Params) -> Params:
            return adapt(self.inner, start, repeat(support, self.steps), self.optimizer)

        if self.first_order:
            return self.inner(adapted(params), query)
        return gradient(
            lambda free: self.inner.loss(adapted(params | free), query),
            self.inner.trainable(params),
        )
