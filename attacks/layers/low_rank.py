"""The two factors of a layer's gradient, `errors^T features`, apart from its noise."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SIGMAS = 5
"""An entry within this many standard deviations of the noise counts as zero."""
_PINNED = 0.01
"""The most that a direction may be on its zeros, beside any other."""
_MOST_LEVERAGE = 0.999
_LOUD = 2.5
"""The least that any other must be there, beside the noise."""


@dataclass(frozen=True, eq=False)
class Factor:
    """The errors or the features of a batch, mixed. An example's are `points @ direction`.

    Attributes:
        points: A row for each unit or feature: the singular vectors times their values.
        noise: The standard deviation of the noise in each row.
        live: The rows that hold more than noise.
    """

    points: Tensor
    noise: Tensor
    live: Tensor

    @classmethod
    def of(cls, matrix: Tensor, vectors: Tensor) -> Self:
        """The rows of `matrix`, in the orthonormal columns of `vectors`."""
        points, rank = matrix @ vectors, vectors.shape[1]
        spare, lengths = max(matrix.shape[1] - rank, 1), points.norm(dim=1)
        noise = matrix.addmm(points, vectors.T, alpha=-1).norm(dim=1) / spare**0.5
        # With few columns to spare, one row's own estimate is often far too low.
        typical = (0.3 + 2 / spare) * noise[lengths > 0].median()
        # Some rounding is alike along a row, so the residual does not show it.
        noise = noise + typical + 1e-12 * lengths.max() + 1e-7 * lengths
        return cls(points, noise, (lengths > (_SIGMAS + rank**0.5) * noise).nonzero()[:, 0])

    def blur(self, directions: Tensor) -> Tensor:
        """For each direction, the most that noise moves each of its entries."""
        return _SIGMAS * self.noise * directions.norm(dim=1, keepdim=True)

    def zeros(self, directions: Tensor) -> Tensor:
        return (directions @ self.points.T).abs() < self.blur(directions)

    def is_pinned(self, zeros: Tensor, firmly: bool = True) -> Tensor:
        """For each row of `zeros`, whether one direction vanishes there, and no other nearly does.

        A mixture of two examples vanishes only where both do, which leaves their ratio free.
        `firmly` asks that this rests neither on one point nor on noise.
        """
        whitened = torch.linalg.qr(self.points[self.live]).Q
        in_noise = (self.points / self.noise[:, None])[self.live]
        rows = zeros[:, self.live]
        return torch.tensor([_pins(whitened[own], in_noise[own], firmly) for own in rows])


def _pins(whitened: Tensor, in_noise: Tensor, firmly: bool) -> bool:
    count, rank = whitened.shape
    if count <= rank:  # Some direction vanishes at any `rank - 1` points.
        return False
    squares, directions = torch.linalg.eigh(whitened.T @ whitened)
    if squares[0].clamp(min=1e-14) >= _PINNED**2 * squares[1]:
        return False
    if not firmly:
        return True
    # Some mixture of two examples with the same zeros vanishes at any one point more.
    leverages = ((whitened @ directions[:, 1:]).square() / squares[1:]).sum(1)
    # What tells two examples apart there may be noise alone.
    over_noise = torch.linalg.eigvalsh(in_noise.T @ in_noise)[1] / count
    return bool(leverages.max() < _MOST_LEVERAGE and over_noise > _LOUD**2)


@dataclass(frozen=True, eq=False)
class LowRank:
    """A gradient as `errors.points @ (features.points / values).T`, plus noise.

    Attributes:
        errors: The side of the layer's units.
        features: The side of what it took.
        values: The singular values.
        residual: The fraction of the gradient's norm that the factors leave unexplained.
    """

    errors: Factor
    features: Factor
    values: Tensor
    residual: float

    @classmethod
    def of(cls, matrix: Tensor, most: int) -> Self:
        """Factors of rank `most`, or less where the rest does not stand out from the noise."""
        left, values, right = torch.svd_lowrank(matrix, q=min(most + 6, *matrix.shape), niter=2)
        rank = max(1, int((values[:most] > 1.5 * values[most]).sum()))
        rank = min(rank, int((values > 1e-12 * values[0]).sum()))
        left, values, right = left[:, :rank], values[:rank], right[:, :rank]
        residual = matrix.addmm(left * values, right.T, alpha=-1).norm() / matrix.norm()
        return cls(Factor.of(matrix, right), Factor.of(matrix.T, left), values, float(residual))

    @property
    def rank(self) -> int:
        return len(self.values)

    def dual(self, directions: Tensor) -> Tensor:
        """The directions in one factor that go with these in the other."""
        inverse, is_singular = torch.linalg.inv_ex(directions)
        return (torch.linalg.pinv(directions) if is_singular else inverse).T / self.values
