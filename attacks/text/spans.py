"""Test whether a layer took a vector (the span check of DAGER, Petrov et al., 2024).

A linear layer's gradient is `inputs^T errors`, so its columns span its inputs while those are fewer
than it is wide. A vector is scored by `|x U / s|`, with the singular values `s` raised to the level
of the noise. That needs no rank, and it fades gently as noise or more tokens fill the space.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from harness.observation import Observation

from ..images.gradients import mean_gradient, unshifted_update
from .structure import Layer, Site

_MOST_COLUMNS = 1024
_SKETCHED_COLUMNS = 256


class Gradients:
    """The client's mean gradient, with the optimizer taken out where it is linear."""

    def __init__(self, observation: Observation) -> None:
        self._observation, self._update = observation, unshifted_update(observation)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Tensor:
        self.used.add(name)
        count = self._observation.inputs.known_count or 1
        return mean_gradient(self._observation, name, count, self._update).cpu()

    def of(self, layer: Layer) -> Tensor:
        """As [inputs, outputs]."""
        return layer.by_input(self[layer.name])


@dataclass(frozen=True, eq=False)
class Span:
    """The singular vectors and values of a gradient, in float64.

    Attributes:
        lift: As in `Layer`.
    """

    vectors: Tensor
    values: Tensor
    lift: Tensor | None

    @classmethod
    def of(cls, gradient: Tensor, lift: Tensor | None = None) -> Self:
        # Not by the eigenvalues of its Gram matrix: squaring would lose the level of the noise.
        if gradient.shape[1] > len(gradient):
            gradient = torch.linalg.qr(gradient.T, mode="r").R.T
        vectors, values, _ = torch.linalg.svd(gradient, full_matrices=False)
        return cls(vectors, values, lift)

    @cached_property
    def floor(self) -> float:
        """About the largest singular value that is noise alone, if any is."""
        values = self.values
        # Normalisation leaves one direction empty, and a square matrix of noise has tiny values.
        low = values[-min(max(2, len(values) // 48), len(values))]
        return float(torch.minimum(values.median(), 8 * low).clamp(min=1e-9 * values[0]))

    @cached_property
    def weights(self) -> Tensor:
        return self.floor / self.values.clamp(min=self.floor)

    @cached_property
    def residual(self) -> Tensor:
        """A matrix that shrinks the layer's inputs, and leaves other vectors about as they are."""
        vectors, width = self.vectors, len(self.vectors)
        if vectors.shape[1] == width:
            matrix = vectors * self.weights
        else:
            kept = (
                torch.eye(width) if width <= _MOST_COLUMNS else gaussian(width, _SKETCHED_COLUMNS)
            )
            matrix = kept.double() - vectors * (1 - self.weights) @ (vectors.T @ kept.double())
        return (matrix if self.lift is None else self.lift.double() @ matrix).float()


def spans_at(site: Site, gradients: Gradients) -> list[Span]:
    """One for all the layers that take the site's input, and then one for each that lifts it."""
    direct: list[Tensor] = []
    lifted: list[Span] = []
    for layer in site.layers:
        gradient = gradients.of(layer)
        if not gradient.any():
            continue
        if layer.lift is None:
            direct.append(gradient)
        else:
            lifted.append(Span.of(gradient, layer.lift))
    return [Span.of(torch.cat(direct, 1)), *lifted] if direct else lifted


def sketched(matrix: Tensor, columns: int) -> Tensor:
    """With fewer columns, which keep the length of `x @ matrix` roughly in proportion."""
    return matrix if matrix.shape[1] <= columns else matrix @ gaussian(matrix.shape[1], columns)


def gaussian(rows: int, columns: int) -> Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
