"""A distance that learns, from the residuals themselves, which entries to trust.

A ReLU that flips adds a jump to the gradient, so even a good guess leaves a residual that acts as
noise, hundreds of times stronger in some layers and directions than in others. A channel adds its
own. The distance is the negative log-likelihood under that noise, with a variance for each tensor
and a covariance across its rows and across its columns.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from meta import Params

from ...stand_in import norm

_FEWEST_ENTRIES = 256
"""Smaller tensors share one variance, since a guess could fit one of them perfectly by chance."""
_PSEUDO_ENTRIES = 10
"""Each variance is shrunk towards the common one, as if by this many more entries."""
_LONGEST_SIDE = 600
_POWER = 0.3
"""Of the inverse covariance. At 1, the full whitening, the search stalls far from the truth."""
_DAMPING = 0.01
_STATISTICS_UNIT = 0.01
"""As a fraction of a buffer's size, most of which is left over from before the client's steps."""


class Metric:
    """Weighs residuals against the update `target`, which `count` examples made.

    A tensor that has a matrix in `unmixers` is compared after its product with that matrix.
    With `is_pruned`, columns of zeros were left out, and do not count towards a variance.
    `row_power` is that of the inverse covariance across a tensor's rows.

    Attributes:
        factors: The whitening matrices. They change in place.
        blocks: How many residuals there are.
    """

    def __init__(
        self,
        target: Params,
        statistics: Params,
        count: int,
        unmixers: Params,
        is_pruned: bool = False,
        row_power: float = _POWER,
    ) -> None:
        self._target, self._unmixers, self._row_power = target, unmixers, row_power
        size = sum(tensor.numel() for tensor in target.values())
        self._unit = float(norm(target)) / size**0.5
        self._matrices = [
            name
            for name, t in target.items()
            if t.dim() > 1 and (t.numel() >= _FEWEST_ENTRIES or name in unmixers)
        ]
        self._rest = [name for name in target if name not in self._matrices]
        self._statistics_units = {
            n: _STATISTICS_UNIT * (float(t.square().mean().sqrt()) or 1)
            for n, t in statistics.items()
        }
        like = next(iter(target.values()))
        entries = [_free_entries(target[name], count, is_pruned) for name in self._matrices]
        if self._rest:
            entries.append(sum(target[name].numel() for name in self._rest))
        if statistics:
            # They are few, but alone fix the brightness and contrast that BatchNorm takes out.
            entries.append(max(sum(t.numel() for t in statistics.values()), sum(entries) // 10))
        self.blocks = len(entries)
        self._entries = like.new_tensor(entries)
        self._sides: list[tuple[int, bool]] = []
        self.factors: list[Tensor] = []
        for block, name in enumerate(self._matrices):
            for is_left, side in zip((True, False), self._block(name, target).shape, strict=True):
                if 1 < side <= _LONGEST_SIDE:
                    self._sides.append((block, is_left))
                    self.factors.append(torch.eye(side).to(like))
        self._covariances = [torch.zeros_like(factor) for factor in self.factors]

    def residuals(self, update: Params, statistics: Params) -> list[Tensor]:
        """One matrix for each large tensor, then a vector for the rest and for the statistics."""
        missed = {name: (update[name] - t) / self._unit for name, t in self._target.items()}
        blocks = [self._block(name, missed) for name in self._matrices]
        if self._rest:
            blocks.append(torch.cat([missed[name].flatten() for name in self._rest]))
        if statistics:
            blocks.append(torch.cat([t / self._statistics_units[n] for n, t in statistics.items()]))
        return blocks

    def weigh(
        self, residuals: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Each residual's whitened sum of squares, its variance, and the whitened residual.

        The distance's derivative by a residual is the whitened one over the variance.
        """
        whitened = [residual.detach() for residual in residuals]
        for (block, is_left), factor in zip(self._sides, factors, strict=True):
            whitened[block] = factor @ whitened[block] if is_left else whitened[block] @ factor
        pairs = zip(residuals, whitened, strict=True)
        squares = torch.stack([(residual.detach() * white).sum() for residual, white in pairs])
        common = squares.sum() / self._entries.sum()
        variances = (squares + _PSEUDO_ENTRIES * common) / self._entries + 1e-16
        return squares, variances, whitened

    def distance(self, residuals: Sequence[Tensor]) -> float:
        return float((self._entries * self.weigh(residuals, self.factors)[1].log()).sum() / 2)

    def observe(self, residuals: Sequence[Tensor]) -> None:
        """Add one iteration's residuals to the running covariances."""
        for (block, is_left), covariance in zip(self._sides, self._covariances, strict=True):
            rows = residuals[block] if is_left else residuals[block].T
            rows = rows / rows.norm().clamp(min=1e-30)
            covariance.addmm_(rows, rows.T, beta=0.8)

    def refresh(self) -> None:
        sides = zip(self._sides, self.factors, self._covariances, strict=True)
        for (_, is_left), factor, covariance in sides:
            power = self._row_power if is_left else _POWER
            mean = covariance.diagonal().mean()
            if mean > 0:
                # The damping goes in first: the solver is slow on tiny eigenvalues.
                damped = covariance / mean
                damped.diagonal().add_(_DAMPING)
                values, vectors = torch.linalg.eigh(damped)
                factor.copy_((vectors * values.clamp(min=_DAMPING) ** -power) @ vectors.T)

    def _block(self, name: str, tensors: Params) -> Tensor:
        matrix = _matrix(tensors[name])
        return self._unmixers[name] @ matrix if name in self._unmixers else matrix


def _matrix(tensor: Tensor) -> Tensor:
    """Outputs by inputs. A channels-last kernel needs no copy in this order."""
    return (tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor).flatten(1)


def _free_entries(tensor: Tensor, count: int, is_pruned: bool) -> int:
    """A linear layer's gradient has a rank of at most the number of examples."""
    if is_pruned and tensor.dim() == 2 and tensor.any():
        tensor = tensor[:, tensor.any(0)]
    return tensor.numel() if tensor.dim() > 2 else min(count, *tensor.shape) * max(tensor.shape)
