"""Split a low-rank matrix into factors, one of which has many zeros."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_SIGMAS = 5
"""An entry within this many standard deviations of the noise counts as zero."""
_STRAY_ZEROS = 0.01
_SHUFFLING = 0.6


@dataclass(frozen=True, eq=False)
class LowRank:
    """A matrix as `left @ right` plus noise, without its rows that hold noise alone.

    Attributes:
        left: Its columns are the left singular vectors times their values.
        right: Orthonormal rows.
        noise: The standard deviation of the noise in each row of `left`.
        rows: Which of the matrix's rows those are.
        residual: The fraction of the matrix's norm that the factors leave unexplained.
    """

    left: Tensor
    right: Tensor
    noise: Tensor
    rows: Tensor
    residual: float

    @classmethod
    def of(cls, matrix: Tensor, most: int) -> Self:
        """Factors of rank `most`, or less where the rest does not stand out from the noise."""
        _, values, vectors = torch.svd_lowrank(matrix, q=min(most + 6, *matrix.shape), niter=2)
        rank = max(1, int((values[:most] > 1.5 * values[most]).sum()))
        rank = min(rank, int((values > 1e-12 * values[0]).sum()))
        right = vectors[:, :rank].T
        left = matrix @ right.T
        rest = (matrix - left @ right).norm(dim=1)
        noise = rest / (matrix.shape[1] - rank) ** 0.5
        # With few columns to spare, one row's own estimate is often far too low.
        typical = (0.3 + 2 / (matrix.shape[1] - rank)) * noise.median()
        noise = noise + typical + 1e-12 * left.abs().max()
        # Some rounding is alike along a row, so the residual does not show it.
        noise = noise + 1e-7 * left.norm(dim=1)
        rows = (left.norm(dim=1) > (_SIGMAS + rank**0.5) * noise).nonzero()[:, 0]
        return cls(left[rows], right, noise[rows], rows, float(rest.norm() / matrix.norm()))

    @property
    def rank(self) -> int:
        return len(self.right)

    def zeros(self, directions: Tensor) -> Tensor:
        """For each row of `directions`, where `left @ direction` vanishes."""
        bound = _SIGMAS * self.noise * directions.norm(dim=1, keepdim=True)
        return (directions @ self.left.T).abs() < bound


class SparseSearch:
    """Gathers directions `q` that make `left @ q` sparse, and keeps the sparsest basis of them.

    Each start descends by iteratively reweighted least squares, which finds a vector with many
    zeros far sooner than drawing sets of rows does.

    Sparsity alone misleads where a model has one output, or two classes: two examples' errors then
    cancel wherever their ReLUs agree. So a direction whose zeros are just the ones that a guessed
    example predicts comes before all others.

    Attributes:
        basis: The best so far.
        other_basis: A less greedy one, whose examples suggest zeros when the best has stalled.
    """

    def __init__(self, factors: LowRank) -> None:
        self._factors = factors
        # Whitened rows of equal length, so that neither a faint example nor a faint unit is lost.
        self._whitening = torch.eye(factors.rank, dtype=factors.left.dtype)
        for _ in range(8):
            rows = _unit(factors.left @ self._whitening)
            _, values, vectors = torch.linalg.svd(rows, full_matrices=False)
            self._whitening = self._whitening @ vectors.T / values.clamp(min=1e-9)
        self._rows = _unit(factors.left @ self._whitening)
        self._outer = (self._rows[:, :, None] * self._rows[:, None, :]).flatten(1)
        self.basis = self.other_basis = factors.left.new_empty(0, factors.rank)
        self._predicted = factors.left.new_empty(0, len(factors.left))

    def extend(self, starts: int, suspected_zeros: Tensor) -> None:
        """Descend from random starts, and from `suspected_zeros`, the likeliest rows first."""
        rank, size = self._factors.rank, len(self._rows)
        weights = (torch.rand(starts, size) < 1.5 * rank / size).double() + 1e-3
        self._predicted = torch.cat([self._predicted, suspected_zeros.double()]).unique(dim=0)
        hints = suspected_zeros[:rank].double().repeat(max(1, starts // 2 // rank), 1)
        hints[rank:] *= torch.rand_like(hints[rank:]) ** 4
        weights = torch.cat([weights, hints + 1e-6])
        found = torch.randn(len(weights), rank, dtype=weights.dtype)
        ridge = 1e-13 * torch.eye(rank, dtype=weights.dtype)
        for width in torch.logspace(-0.8, -4, 28).tolist():
            moments = (weights / weights.sum(1, keepdim=True) @ self._outer).view(-1, rank, rank)
            found = _unit(torch.linalg.solve(moments + ridge, found))
            weights = 1 / ((found @ self._rows.T).square() + width**2 / rank)
        known = torch.cat([self.basis, self._polished(found, suspected_zeros)])
        self.basis, self.other_basis = self._sparsest(known, 0), self._sparsest(known, _SHUFFLING)

    def _polished(self, found: Tensor, suspected_zeros: Tensor) -> Tensor:
        """The least-squares direction for each one's zeros, with rows weighed by their noise."""
        factors = self._factors
        rows = factors.left / factors.noise[:, None]
        directions = _unit(found @ self._whitening.T)
        zeros = factors.zeros(directions) | ((found @ self._rows.T).abs() < 1e-5)
        # A descent drifts away from an example with few zeros, even if it starts there.
        zeros = torch.cat([zeros, suspected_zeros])
        for _ in range(2):
            zeros = zeros[zeros.sum(1) > factors.rank + 1]
            if not len(zeros):
                return directions[:0]
            zeros = zeros.unique(dim=0)
            triangle = torch.linalg.qr(zeros[:, :, None] * rows, mode="r").R
            directions = torch.linalg.svd(triangle).Vh[:, -1]
            zeros = factors.zeros(directions)
        return directions

    def _sparsest(self, directions: Tensor, shuffling: float) -> Tensor:
        """Independent sets form a matroid, so the greedy choice is the sparsest basis."""
        zeros = self._factors.zeros(directions).double()
        differences = zeros @ (1 - self._predicted).T + (1 - zeros) @ self._predicted.T
        is_predicted = (differences <= _STRAY_ZEROS * zeros.shape[1]).any(1)
        sparsity = zeros.mean(1) * (1 - shuffling * torch.rand(len(zeros)))
        order = (sparsity + is_predicted).argsort(descending=True, stable=True)
        directions = directions[order]
        rest = _unit(torch.linalg.solve(self._whitening, directions.T).T)
        chosen: list[int] = []
        while len(chosen) < self._factors.rank and (fresh := rest.norm(dim=1) > 0.02).any():
            chosen.append(int(fresh.nonzero()[0]))
            axis = _unit(rest[chosen[-1]])
            rest = rest - (rest @ axis)[:, None] * axis
        return directions[chosen]

    def completed(self, basis: Tensor) -> Tensor:
        """`basis`, filled up where too few sparse directions are known yet."""
        known = torch.linalg.solve(self._whitening, basis.T)
        others = torch.linalg.qr(known, mode="complete").Q[:, len(basis) :]
        return torch.cat([basis, _unit((self._whitening @ others).T)])


def _unit(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=-1, keepdim=True).clamp(min=1e-300)
