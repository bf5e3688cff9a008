"""Solve differentiable code for its input, by Gauss-Newton steps and conjugate gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .inverses import Inverse
from .trials import Layout, Map

_ROUNDS, _STALLS, _HALVINGS = 60, 5, 12
_ITERATIONS, _SAMPLES = 30, 12


class _Jacobian:
    """The products with a function's derivative at one point, and with its transpose."""

    @torch.enable_grad()
    def __init__(self, function: Map, at: Tensor) -> None:
        self._input = at.detach().requires_grad_()
        self._output = function(self._input)
        self._weights = torch.zeros_like(at, requires_grad=True)
        self._pulled = self.transposed(self._weights)

    def times(self, change: Tensor) -> Tensor:
        return torch.autograd.grad(self._pulled, self._weights, change, retain_graph=True)[0]

    def transposed(self, change: Tensor) -> Tensor:
        options = {"retain_graph": True, "create_graph": change.requires_grad}
        return torch.autograd.grad(self._output, self._input, change, **options)[0]


@dataclass(frozen=True, eq=False)
class Newton(Inverse):
    function: Map
    layout: Layout

    def solve(self, sent: Tensor) -> Tensor:
        layout, found, stalls, damping = self.layout, self._start(sent), 0, 0.1
        missed, size = sent - self.function(found), layout.typical(sent)
        for _ in range(_ROUNDS):
            if stalls == _STALLS or layout.error(sent - missed, sent) < 4 * layout.eps:
                break
            jacobian = _Jacobian(self.function, found)
            rows, columns = self._balance(jacobian, damping)
            # Where the slope is nearly zero, a full step would overshoot by far.
            reach = layout.typical(found / columns)
            step = _least_squares(jacobian, rows, columns, _within(rows * missed, reach), damping)
            step = _within(step, layout.typical(found) + found.abs())
            before = layout.norms(missed)
            for _ in range(_HALVINGS):
                left = sent - self.function(found + step)
                plain = (left / size).norm() / (missed / size).norm()
                if min(plain, (rows * left).norm() / (rows * missed).norm()) < 1:
                    found, missed = found + step, left
                    break
                step = step / 2
            stalls = 0 if (layout.norms(missed) < 0.8 * before).any() else stalls + 1
            damping = max(damping / 2, 1e-6)
        return found

    def linearised(self, at: Tensor) -> tuple[Map, Map]:
        # The transpose undoes a rotation, and the rest of the way is one factor for each tensor.
        jacobian, change = _Jacobian(self.function, at), self.layout.noise(6)
        there_and_back = jacobian.transposed(jacobian.times(change))
        gains = self.layout.spread(self.layout.norms(change) / self.layout.norms(there_and_back))
        return self.function, lambda change: gains * jacobian.transposed(change)

    def _start(self, sent: Tensor) -> Tensor:
        """The transpose's answer, at the size that gives an output nearly as large as `sent`."""
        layout = self.layout
        origin = self.function(torch.zeros_like(sent)).nan_to_num()
        goal = sent - origin
        start = _Jacobian(self.function, layout.typical(goal) * layout.noise(6)).transposed(goal)
        start = start / layout.typical(start) * layout.typical(goal)
        for _ in range(_HALVINGS):
            ratio = 0.7 * layout.typical(goal) / layout.typical(self.function(start) - origin)
            start = start * ratio ** (1 / 3)
        return start

    def _balance(self, jacobian: _Jacobian, floor: float) -> tuple[Tensor, Tensor]:
        """Factors that give the derivative's rows, and then its columns, about unit length."""

        def factors(product: Map) -> Tensor:
            samples = (product(self.layout.noise(10 + n).sign()) for n in range(_SAMPLES))
            lengths = torch.stack([sample.double().square() for sample in samples]).mean(0).sqrt()
            typical = self.layout.typical(lengths)
            # Lengths that differ only by the luck of these samples are taken as equal.
            is_even = self.layout.norms(lengths / typical - 1) < 0.3 * self.layout.sizes.sqrt()
            lengths = lengths.to(typical).where(self.layout.spread(is_even) == 0, typical)
            return 1 / lengths.maximum(floor * typical)

        rows = factors(jacobian.times)
        return rows, factors(lambda change: jacobian.transposed(rows * change))


def _within(vector: Tensor, reach: Tensor) -> Tensor:
    return vector.clamp(-3 * reach, 3 * reach)


def _least_squares(
    jacobian: _Jacobian, rows: Tensor, columns: Tensor, goal: Tensor, damping: float
) -> Tensor:
    """Damped CGLS. SciPy's LSQR would take every product through NumPy, and off the device."""
    missed, step = goal, torch.zeros_like(goal)
    direction = slope = columns * jacobian.transposed(rows * missed)
    power = first = _power(slope)
    for _ in range(_ITERATIONS):
        if power <= 1e-6 * first:
            break
        image = rows * jacobian.times(columns * direction)
        length = power / (_power(image) + damping * _power(direction))
        step, missed = step + length * direction, missed - length * image
        slope = columns * jacobian.transposed(rows * missed) - damping * step
        power, before = _power(slope), power
        direction = slope + power / before * direction
    return columns * step


def _power(vector: Tensor) -> Tensor:
    return vector.double().square().sum()
