"""Plain SGD on a `Sequential` of dense layers, with no copy of the weights for each task.

A dense layer's gradient is `GᵀX`, from its inputs `X` and the loss's slopes `G` by its outputs.
So after any steps it maps `x` to `x Wᵀ + b - lr (x Xᵀ + 1) G`, with a row of `X` and `G` for each
example of each step. Where those are few, they are cheaper to keep than the adapted weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..forward.chain import Step, as_chain
from ..optim import SGD, Optimizer
from ..optim.settings import is_off
from ..params import Params
from .task_loss import TaskLoss

_ELEMENTWISE = frozenset(
    {nn.Identity, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh}
)
_MOST_FACTORS_PER_WEIGHT = 3  # On a 40-wide MLP, the two forms take equally long at about 4.

Factors = dict[int, tuple[Tensor, Tensor]]
"""Two stacks of rows for each layer that adapts, by its place in the chain."""


@dataclass(frozen=True)
class LowRankSGD:
    task: TaskLoss
    chain: list[Step]
    adapting: set[int]
    """The ids of the parameters that step."""
    lr: float
    steps: int

    @staticmethod
    def of(task: TaskLoss, start: Params, optimizer: Optimizer, steps: int) -> "LowRankSGD | None":
        """None where this form would be inexact or slower."""
        support, query = task.chunk.support[0], task.chunk.query[0]
        if not (task.chunk.stacked and _are_rows(support) and _are_rows(query)):
            return None
        if type(task) is not TaskLoss:
            return None
        if type(optimizer) is not SGD or not isinstance(optimizer.lr, int | float):
            return None
        decay = optimizer.weight_decay
        if isinstance(decay, Mapping) or not (is_off(decay) and is_off(optimizer.momentum)):
            return None
        chain = as_chain(task.model, {})
        if not chain or not all(type(x) is tuple or type(x) in _ELEMENTWISE for x in chain):
            return None

        adapting = set(map(id, start.values()))
        layers = [x for x in chain if isinstance(x, tuple) and not adapting.isdisjoint(map(id, x))]
        uses = [id(p) for layer in layers for p in layer if id(p) in adapting]
        # Each must be used once, and a bias steps only beside its weight.
        if sorted(uses) != sorted(adapting) or any(id(w) not in adapting for w, _ in layers):
            return None
        factors = steps * support.shape[1] * sum(sum(weight.shape) for weight, _ in layers)
        if factors > _MOST_FACTORS_PER_WEIGHT * sum(weight.numel() for weight, _ in layers):
            return None
        return LowRankSGD(task, chain, adapting, optimizer.lr, steps)

    def query_loss(self, first_order: bool) -> Tensor:
        """After adapting, summed over the tasks."""
        factors: Factors = {}
        inputs, targets = self.task.chunk.support
        for _ in range(self.steps):
            outputs, seen = self._forward(inputs, factors)
            # The loss may write to the outputs, which are also the last layer's result.
            loss = self.task.loss_of(outputs.clone(), targets)
            results = [y for _, y in seen.values()]
            slopes = torch.autograd.grad(loss, results, create_graph=not first_order)
            for (place, (x, _)), slope in zip(seen.items(), slopes, strict=True):
                x = x.detach() if first_order else x
                if place in factors:
                    earlier_x, earlier_slope = factors[place]
                    x, slope = torch.cat([earlier_x, x], 1), torch.cat([earlier_slope, slope], 1)
                factors[place] = x, slope
        inputs, targets = self.task.chunk.query
        return self.task.loss_of(self._forward(inputs, factors)[0], targets)

    def _forward(self, value: Tensor, factors: Factors) -> tuple[Tensor, Factors]:
        """The outputs, and what went into and came out of each layer that adapts."""
        seen: Factors = {}
        for place, step in enumerate(self.chain):
            if not isinstance(step, tuple):
                # A layer's result must stay as it is, for its slope to be asked for.
                value = step.forward(value.clone() if vars(step).get("inplace") else value)
                continue
            input, value = value, F.linear(value, *step)
            if place in factors:
                rows, slopes = factors[place]
                overlaps = torch.bmm(input, rows.mT)
                if id(step[1]) in self.adapting:
                    overlaps = overlaps + 1
                value = torch.baddbmm(value, overlaps, slopes, alpha=-self.lr)
            if id(step[0]) in self.adapting:
                seen[place] = input, value
        return value, seen


def _are_rows(inputs: Any) -> bool:
    """Whether they are `(tasks, examples, features)`, precise enough to reorder sums."""
    if type(inputs) is not Tensor or inputs.dim() != 3 or inputs.layout != torch.strided:
        return False
    device = inputs.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return inputs.dtype in (torch.float32, torch.float64) and not autocast
