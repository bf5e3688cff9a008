"""One layer's update, whitened on both sides.

With the update U, an example with the errors d and the inputs a scores

    d^T C^-1 U A^-1 a / sqrt(d^T C^-1 d * a^T A^-1 a).

A holds the second moments of the layer's inputs on public examples, and C = U A^-1 U^T those of the
errors that the update itself contains. So the update's scale cancels. Where the errors on public
examples are many enough, their moments serve as C, and the scale is divided out.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .layers import Factors
from .moments import Moments

_DAMPING, _LEAST_DAMPING = 0.02, 1e-4


class LayerUpdate:
    """`update` has the shape (groups, units, inputs). Weight decay added a multiple of `start`.

    Attributes:
        size: How many numbers it has, unless they are all zero.
    """

    def __init__(
        self, update: Tensor, inputs: Moments, start: Tensor | None, errors: Moments | None = None
    ) -> None:
        is_sent = update != 0
        self.size = update.numel() if is_sent.any() else 0
        solved = inputs.solve(update)
        if start is not None and (start := start * is_sent).any():
            # Fitted, since the update's scale is not taken for known.
            solved_start = inputs.solve(start)
            decay = (solved * start).sum() / (solved_start * start).sum()
            update, solved = update - decay * start, solved - decay * solved_start
        # The weak directions of a matrix that is nearly square, or mostly left out, are noise.
        squareness = (
            min(update.shape[1] / update.shape[2], 1) if is_sent.float().mean() > 0.5 else 1
        )
        damping = max(_DAMPING * squareness**2, _LEAST_DAMPING)
        self._update, self._inputs = update, inputs
        self._errors = errors or Moments(
            _root_of_product(solved.double(), update.double()), damping
        )
        whitened = self._errors.solve(solved.mT).mT
        spread = (whitened * update).mean().double().clamp(min=1e-300).sqrt()
        self._whitened = (whitened / spread).float()

    def scores(self, factors: Factors) -> Tensor:
        errors, inputs = factors.errors, factors.inputs
        along = (inputs.flatten(1, 2) @ self._whitened.mT).view(errors.shape) * errors
        solved = self._errors.solve(errors)
        of_errors = solved @ errors.to(solved).mT
        energy = (self._inputs.solve(inputs) @ inputs.mT * of_errors).sum((0, 2, 3))
        return (along.sum((0, 2, 3)) / energy.sqrt()).where(energy > 0, 0)

    def shares(self, rows: Tensor) -> Tensor:
        """Proportional to the share of each `A^-1 a` that lies in the update's row space.

        Pure noise gives every input the same law, so it cannot favour a client's kind of input.
        """
        solved, errors = self._regress(rows)
        energy = solved.square().sum(1)
        within = (self._errors.solve(errors[None])[0] * errors).sum(1)
        return (within / energy).where(energy > 0, 0)

    def likeness(self, rows: Tensor) -> Tensor:
        """For each two inputs, the cosine of their errors, less what noise would give."""
        solved, errors = map(normalize, self._regress(rows))
        return errors @ errors.T - solved @ solved.T

    def _regress(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """`A^-1 a`, and the errors `U A^-1 a` that the update holds for a."""
        solved = self._inputs.solve(rows[None])[0]
        return solved, (solved @ self._update[0].T).double()


def as_matrix(tensors: Mapping[str, Tensor], names: Sequence[str], groups: int = 1) -> Tensor:
    """A weight with its bias as a last column, scaled so that its largest entry is 1."""
    parts = [tensors[name].detach().double().reshape(len(tensors[name]), -1) for name in names]
    matrix = torch.cat(parts, 1)
    return (matrix / matrix.abs().max().clamp(min=1e-300)).float().unflatten(0, (groups, -1))


def _root_of_product(solved: Tensor, update: Tensor) -> Tensor:
    """Rows whose second moments are `solved update^T`, and no more than its rank can be."""
    if update.shape[1] > update.shape[2]:
        basis, triangle = torch.linalg.qr(update)
        return _root_of_product(basis.mT @ solved, triangle) @ basis.mT
    values, vectors = torch.linalg.eigh(solved @ update.mT)
    return (vectors * values.clamp(min=0).sqrt()[:, None]).mT
