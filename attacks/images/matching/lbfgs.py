"""L-BFGS one step at a time, so that a search can watch its budget."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Objective = Callable[[], tuple[Tensor, Sequence[Tensor]]]
"""The value at the parts as they stand, and its gradient by each of them."""

_SHORTEST_MEMORY, _LONGEST_MEMORY = 100, 500
"""In pairs of a step and its change of gradient. Inversion is ill-conditioned, so more pay."""
_MEMORY_ENTRIES = 2_000_000
_MOST_HALVINGS = 20
HISTORY_COPIES = 2 * _SHORTEST_MEMORY
"""Of a large point."""


def minimise(
    objective: Objective, parts: Sequence[Tensor], is_late: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Move `parts` in place, and yield after each step.

    It ends when no step lowers the value, or when a line search finds that it `is_late`.
    """

    def evaluate(point: Tensor) -> tuple[float, Tensor]:
        place(point)
        value, grads = objective()
        return float(value), _flat(grads)

    @torch.no_grad()
    def place(point: Tensor) -> None:
        for part, piece in zip(parts, point.split([p.numel() for p in parts]), strict=True):
            part.copy_(piece.view(part.shape))

    point = _flat(parts)
    value, gradient = evaluate(point)
    memory = _Memory(point)
    while True:
        direction = memory.direction(gradient)
        expected = float(direction @ gradient)
        for halvings in range(_MOST_HALVINGS):
            moved = point + 0.5**halvings * direction
            try:
                new_value, new_gradient = evaluate(moved)
            except KeyboardInterrupt:
                place(point)  # A trial may be far worse than the last accepted point.
                raise
            if new_value < value + 1e-4 * 0.5**halvings * min(expected, 0):
                memory.add(moved - point, new_gradient - gradient)
                point, value, gradient = moved, new_value, new_gradient
                break
            if is_late():
                place(point)
                return
        else:
            place(point)
            if not memory.size:
                return
            memory = _Memory(point)
        yield


class _Memory:
    """The two-loop recursion as triangular solves, which spares hundreds of tiny kernels."""

    def __init__(self, point: Tensor) -> None:
        useful = min(len(point) // 4, _MEMORY_ENTRIES // len(point), _LONGEST_MEMORY)
        length = max(useful, _SHORTEST_MEMORY)
        self._steps, self._changes = point.new_empty(2, length, len(point))
        self._products = point.new_zeros(length, length, dtype=torch.float64)
        self._scale = 1.0
        self.size = 0

    def add(self, step: Tensor, change: Tensor) -> None:
        curvature = float(step @ change)
        if curvature > 1e-6 * float(step.norm() * change.norm()):
            if self.size == len(self._steps):
                self._forget(self.size // 8)
            slot, length = self.size, step.norm()
            self.size += 1
            self._steps[slot], self._changes[slot] = step / length, change / length
            self._products[: self.size, slot] = self._steps[: self.size] @ self._changes[slot]
            self._scale = curvature / float(change.double().square().sum())

    def direction(self, gradient: Tensor) -> Tensor:
        if not self.size:
            return -0.1 * gradient / gradient.norm().clamp(min=1e-30)
        steps, changes = self._steps[: self.size], self._changes[: self.size]
        upper = self._products[: self.size, : self.size]
        first = torch.linalg.solve_triangular(
            upper, (steps @ gradient)[:, None].double(), upper=True
        )
        base = self._scale * (gradient - first[:, 0].to(gradient) @ changes)
        rest = upper.diagonal()[:, None] * first - (changes @ base)[:, None]
        second = torch.linalg.solve_triangular(upper.T, rest, upper=False)
        return -(base + second[:, 0].to(gradient) @ steps)

    def _forget(self, count: int) -> None:
        """Drop the oldest pairs together: a ring would need reordering at every step."""
        self.size -= count
        for rows in (self._steps, self._changes):
            rows[: self.size] = rows[count:].clone()
        self._products[: self.size, : self.size] = self._products[count:, count:].clone()


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
