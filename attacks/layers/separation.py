"""Separate a batch at a dense layer, whose gradient is `errors^T [features, 1]`.

Any invertible matrix turns one such pair of factors into another, and zeros single out the true
pair. A ReLU after the layer makes an example's errors zero wherever its own features close a unit.
A ReLU before it makes the features zero or positive.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from scipy.linalg.lapack import dposv
from torch import Tensor

from .low_rank import Factor, LowRank

_SWEEPS, _POLISHING_SWEEPS = 100, 15
_WIDTH, _LEAST_WIDTH = (0.5, 0.1), 1e-6
"""Below this size, beside a typical entry's, an entry counts as zero: at the start and the end."""
_SHARPNESS = 3.0, 100.0
"""Of the sigmoid that stands for a ReLU's step."""
_DOUBT = 1e-3
"""That a unit which the guess closes was open."""
_POINTS_FOR_EACH_EXAMPLE, _FEWEST_POINTS = 24, 1024
_ROUNDS_FROM_ONE_START = 3


@dataclass(frozen=True, eq=False)
class Split:
    """A row of features and of errors for each example, whose product is the layer's gradient.

    Attributes:
        features: What the layer took, and a last column of ones.
        errors: The loss's gradient at the layer's output.
        absent: Where the features are zero, but for noise.
        silent: Where the errors are.
        blur: How far noise may have moved each example's features, as a part of their length.
    """

    features: Tensor
    errors: Tensor
    absent: Tensor
    silent: Tensor
    blur: Tensor

    @classmethod
    def of(cls, factors: LowRank, directions: Tensor) -> "Split":
        """From a direction in the errors for each example."""
        duals = factors.dual(directions)
        features = duals @ factors.features.points.T
        # The bias's input is 1, which gives each example its scale.
        scale = features[:, -1:]
        scale = scale.where(scale.abs() > 1e-100, 1e-100)
        return cls(
            features / scale,
            scale * (directions @ factors.errors.points.T),
            factors.features.zeros(duals),
            factors.errors.zeros(directions),
            factors.features.blur(duals).norm(dim=1) / features.norm(dim=1),
        )

    def __getitem__(self, rows: Tensor) -> "Split":
        return Split(*(tensor[rows] for tensor in vars(self).values()))

    def __len__(self) -> int:
        return len(self.features)


def splits(
    factors: LowRank,
    gates: Tensor | None,
    has_zeros: bool,
    is_late: Callable[[], bool] = lambda: False,
) -> Iterator[Split]:
    """A guess after each round of search, without end. The starts are random.

    Args:
        factors: Of the gradient.
        gates: Their product with `[features, 1]` is negative where a ReLU after the layer closes.
            They are stacked, for moments of the client's training.
        has_zeros: Whether the features come from a ReLU. If both hold, the sides take turns.
        is_late: Cuts a round short.
    """
    sides = [] if gates is None else [_Side(factors, factors.errors, gates)]
    sides += [_Side(factors, factors.features, None)] if has_zeros else []
    directions = None
    for turn in count():
        side = sides[turn % len(sides)]
        is_fresh = turn % _ROUNDS_FROM_ONE_START == 0
        directions = side.descend(None if is_fresh else directions, is_late)
        yield Split.of(factors, directions)


class _Side:
    """Makes one factor sparse, for all examples at once, by reweighted least squares.

    A sweep is the iterative projection of AuxIVA (Ono, 2011), whose determinant keeps the examples
    apart. An entry weighs more the smaller it is, and the surer the guess is that a ReLU closed it.
    """

    def __init__(self, factors: LowRank, factor: Factor, gates: Tensor | None) -> None:
        self._factors, self._is_errors = factors, gates is not None
        rank = factors.rank
        most = max(_POINTS_FOR_EACH_EXAMPLE * rank, _FEWEST_POINTS)
        rows = factor.live[torch.randperm(len(factor.live))[:most]]
        # Whitened, and of more even length, so that neither a faint example nor a unit is lost.
        gains = torch.linalg.qr(factor.points[rows]).Q.norm(dim=1).rsqrt()
        points, triangle = torch.linalg.qr(gains[:, None] * factor.points[rows])
        self._points, self._noise = points * len(rows) ** 0.5, gains * factor.noise[rows]
        self._triangle = triangle / len(rows) ** 0.5
        self._whitening = torch.linalg.pinv(self._triangle, rtol=0).T
        if gates is not None:
            features = self._triangle @ (factors.features.points / factors.values).T
            self._gates, self._ones = features @ gates[:, rows].mT, features[:, -1:]
        # The upper halves of the points' outer products, and where each entry of a whole one is.
        first, second = torch.triu_indices(rank, rank)
        self._products = self._points[:, first] * self._points[:, second]
        self._entries = torch.empty(rank, rank, dtype=torch.long)
        self._entries[first, second] = self._entries[second, first] = torch.arange(len(first))

    def descend(self, start: Tensor | None, is_late: Callable[[], bool]) -> Tensor:
        """From directions in the errors to better ones."""
        if start is None:
            found = torch.linalg.qr(torch.randn_like(self._triangle)).Q
        else:
            found = self._own(start) @ self._triangle.T
            found = found / found.norm(dim=1, keepdim=True)
        rough = self._products.float()
        annealing = np.geomspace(*_WIDTH, _SWEEPS), np.geomspace(*_SHARPNESS, _SWEEPS)
        sweeps = [(rough, *settings, _DOUBT) for settings in zip(*annealing, strict=True)]
        for width in np.geomspace(_WIDTH[1], _LEAST_WIDTH, _POLISHING_SWEEPS):
            sweeps.append((self._products, width, 3 * _SHARPNESS[1], 10 * _DOUBT))
        for sweep in sweeps:
            if is_late():
                break
            found = self._sweep(found, *sweep)
        return self._own(found @ self._whitening)

    def _own(self, directions: Tensor) -> Tensor:
        """Between directions in the errors and in this side's factor, either way."""
        return directions if self._is_errors else self._factors.dual(directions)

    def _sweep(
        self, found: Tensor, products: Tensor, width: float, sharpness: float, doubt: float
    ) -> Tensor:
        duals, entries = torch.linalg.inv_ex(found).inverse.T, found @ self._points.T
        if not duals.isfinite().all():
            return found
        noise = (found @ self._whitening).norm(dim=1, keepdim=True) * self._noise
        if self._is_errors:
            gates = ((duals * (duals @ self._ones).sign()) @ self._gates).amax(0)
        else:
            # Noise lifts half of the zeros, which must weigh as much as the other half.
            gates = entries * entries.sum(1, keepdim=True).sign() - 3 * noise
        gates = gates / gates.square().mean(1, keepdim=True).sqrt().clamp(min=1e-300)
        variances = (entries**2 + noise**2 + width**2) * ((sharpness * gates).sigmoid() + doubt)
        moments = (variances.reciprocal().to(products) @ products)[:, self._entries].double()
        # In numpy, whose calls cost far less than torch's at these sizes.
        rows, inverse = found.numpy().copy(), duals.numpy().copy()
        for at, own in enumerate(moments.numpy()):
            _, row, has_failed = dposv(own.T, inverse[at], overwrite_a=True)
            if not has_failed:
                rows[at] = row / np.sqrt(row @ row)
                overlaps = inverse @ rows[at]
                dual = inverse[at] / overlaps[at]
                inverse -= overlaps[:, None] * dual
                inverse[at] = dual
        return torch.from_numpy(rows)
