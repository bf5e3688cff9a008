"""One descent on rows and their targets, towards an observed update."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from meta import Params

from .domain import TableDomain
from .surrogate import SurrogateReLU

EXACT = 1e-9
"""A distance that only rounding explains."""


@dataclass(frozen=True, eq=False)
class Guess:
    rows: Tensor
    targets: Tensor
    distance: float = math.inf


class Distance:
    """From the observed update, with each tensor in units of its own size.

    Args:
        target: The observed update.
        ignores_scale: Take one less the cosine, and not half the squared relative error.
    """

    def __init__(self, target: Params, ignores_scale: bool) -> None:
        sizes = {name: float(t.double().square().mean().sqrt()) for name, t in target.items()}
        # A tensor that holds rounding alone, such as a bias before BatchNorm, is not blown up.
        least = 0.01 * max(sizes.values()) or 1.0
        self._units = {name: max(size, least) for name, size in sizes.items()}
        self._target, self._ignores_scale = self._flat(target), ignores_scale

    def __call__(self, update: Params) -> Tensor:
        guess = self._flat(update)
        size = self._target.norm().clamp(min=1e-30)
        own = guess.norm().clamp(min=1e-30) if self._ignores_scale else size
        return (guess / own - self._target / size).square().sum() / 2

    def scale(self, update: Params) -> float:
        """What `update` must be multiplied by to be as large as the observed one."""
        return float(self._target.norm() / self._flat(update).norm().clamp(min=1e-30))

    def _flat(self, update: Params) -> Tensor:
        return torch.cat([update[name].flatten() / unit for name, unit in self._units.items()])


@torch.enable_grad()
def descend(
    start: Guess,
    distance: Callable[[Tensor, Tensor], Tensor],
    domain: TableDomain,
    progress: Iterator[float],
    row_rates: Tensor,
    target_rate: float,
) -> Iterator[Guess]:
    """Projected Adam, whose rates fall to 0 as `progress` goes to 1. Yields each better guess.

    Args:
        start: Its targets stay as they are if `target_rate` is 0.
        distance: Of rows and targets.
        row_rates: For each feature.
    """
    rows, targets = start.rows.clone(), start.targets.clone()
    free = [rows, targets] if target_rate else [rows]
    # Adam takes one rate for a tensor, so it moves offsets that are then scaled and added.
    moves = [torch.zeros_like(tensor.requires_grad_()) for tensor in free]
    adam, least = torch.optim.Adam(moves, betas=(0.9, 0.99), eps=1e-12), math.inf
    for done in progress:
        with SurrogateReLU():
            value = distance(rows, targets)
        if (now := float(value.detach())) < least:
            least = now
            yield Guess(rows.detach().clone(), targets.detach().clone(), now)
        if not EXACT < now < math.inf:
            return
        gradients = torch.autograd.grad(value, free, materialize_grads=True)
        with torch.no_grad():
            for move, gradient in zip(moves, gradients, strict=True):
                move.zero_().grad = gradient.nan_to_num(0, 0, 0)
            adam.param_groups[0]["lr"] = math.cos(math.pi / 2 * done) ** 2
            adam.step()
            rows.copy_(domain.relaxed(rows + row_rates * moves[0]))
            if target_rate:
                targets += target_rate * moves[1]
