"""The gradient of all that a client minimises: its loss, and the model's penalties."""

import torch
from torch import Tensor, nn

import meta
from meta import Params
from meta.params import Batch, LossFunction

from ..models.penalties import collected_penalties


class PenalisedGradient(meta.LossGradient):
    """At any weights."""

    def loss(self, params: Params, batch: Batch) -> Tensor:
        with collected_penalties() as penalties:
            return sum(penalties, super().loss(params, batch))


class OwnGradient(meta.LossGradient):
    """At the model's own weights, without the cost of a functional call."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self._model, self.loss_fn, self.buffers = model, loss_fn, None

    @torch.enable_grad()
    def __call__(self, params: Params, batch: Batch) -> Params:
        inputs, targets = batch
        with collected_penalties() as penalties:
            loss = sum(penalties, self.loss_fn(self._model(inputs), targets))
        # Not `backward`, which runs accumulation hooks that a replay would leave out.
        grads = torch.autograd.grad(loss, list(params.values()), allow_unused=True)
        return {name: grad for name, grad in zip(params, grads, strict=True) if grad is not None}
