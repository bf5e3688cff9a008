"""Split a random stage into a deterministic map and the noise that it adds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .trials import Layout, Map, Run

_DRAWS, _MOST_COLUMNS = 8, 256
_GAP = 30
"""How far the directions that noise spans must stand out from the others."""


@dataclass(frozen=True, eq=False)
class Span:
    """The directions that noise takes in one tensor, along `axis`, or flattened if that is None."""

    axis: int | None
    basis: Tensor

    def removed(self, tensor: Tensor) -> Tensor:
        # Noise that dwarfs the update would leave its own rounding behind in single precision.
        columns = _columns(tensor, self.axis).double()
        return self._as(tensor, columns - self.basis @ (self.basis.T @ columns)).to(tensor)

    def complete(self, is_sent: Tensor) -> Tensor:
        """The entries of the columns that arrived whole. Only those can be cleaned."""
        columns = _columns(is_sent, self.axis)
        return self._as(is_sent, columns & columns.all(0))

    def _as(self, like: Tensor, columns: Tensor) -> Tensor:
        if self.axis is None:
            return columns.view(like.shape)
        return columns.reshape(like.movedim(self.axis, 0).shape).movedim(0, self.axis)


@dataclass(frozen=True, eq=False)
class Support:
    """The entries of one tensor that noise drowns, where it leaves the others alone."""

    is_quiet: Tensor

    def removed(self, tensor: Tensor) -> Tensor:
        return tensor * self.is_quiet

    def complete(self, is_sent: Tensor) -> Tensor:
        return is_sent & self.is_quiet


Spans = list[Span | Support | None]


@dataclass(frozen=True, eq=False)
class AdditiveNoise:
    """What a stage does apart from its noise, and that noise.

    Attributes:
        spans: For each tensor, the few directions that hold strong noise, if there are such.
        std: For each entry, the standard deviation of the noise outside those.
        sample: One draw of the noise within them.
    """

    layout: Layout
    signal: Map
    spans: Spans
    std: Tensor
    sample: Tensor

    def cleaned(self, vector: Tensor) -> Tensor:
        return _cleaned(self.layout, self.spans, vector)

    def complete(self, is_sent: Tensor) -> Tensor:
        pairs = zip(self.spans, self.layout.parts(is_sent), strict=True)
        return torch.cat([(span.complete(t) if span else t).flatten() for span, t in pairs])


def additive_noise(run: Run, layout: Layout, probe: Tensor) -> AdditiveNoise | None:
    """None unless the draw cancels between two inputs. Any mean that it has is public."""

    def from_zero(vector: Tensor, draw: int) -> Tensor:
        return run(vector, draw) - run(torch.zeros_like(vector), draw)

    def odd_part(vector: Tensor, draw: int) -> Tensor:
        """For noise whose size follows the update's."""
        return (run(vector, draw) - run(-vector, draw)) / 2

    for signal in (from_zero, odd_part):
        first, rounding = signal(probe, 0), 8 * layout.eps * layout.norms(run(probe, 0))
        allowed = rounding + 1e-5 * layout.norms(first)
        differences = (layout.norms(signal(probe, draw) - first) for draw in range(1, _DRAWS))
        if all((difference <= allowed).all() for difference in differences):
            break
    else:
        return None
    held_out, *draws = (run(probe, draw) - first for draw in range(_DRAWS + 1))
    mean = torch.stack(draws).mean(0)
    by_tensor = zip(*(layout.parts(draw - mean) for draw in (held_out, *draws)), strict=True)
    spans: Spans = [
        _span(own[0], list(own[1:])) or _support(torch.stack(own), like) if own[0].any() else None
        for own, like in zip(by_tensor, layout.parts(probe), strict=True)
    ]
    powers = [layout.norms(_cleaned(layout, spans, draw - mean)).square() for draw in draws]
    noise = (torch.stack(powers).sum(0) / (_DRAWS - 1)).sqrt()
    offset = _cleaned(layout, spans, mean)
    is_offset = layout.norms(offset) > rounding + 2 * noise / _DRAWS**0.5
    offset = offset * layout.spread(is_offset)
    return AdditiveNoise(
        layout,
        lambda vector: signal(vector, 0) + offset,
        spans,
        layout.spread(noise * (noise > rounding) / layout.sizes.sqrt()),
        held_out - _cleaned(layout, spans, held_out),
    )


def _span(held_out: Tensor, draws: list[Tensor]) -> Span | None:
    """The narrowest that holds a further draw too."""
    found = []
    for axis in (*range(held_out.dim()), None):
        columns = torch.cat([_columns(draw, axis) for draw in draws], 1)
        strongest = columns.norm(dim=0).argsort(descending=True)[:_MOST_COLUMNS]
        vectors, values, _ = torch.linalg.svd(columns[:, strongest].double(), full_matrices=False)
        floor = values.median().clamp(min=1e-6 * values[0])
        span = Span(axis, vectors[:, values > _GAP * floor])
        if span.removed(held_out).norm() < held_out.norm() / 10:
            found.append(span)
    return min(found, key=lambda span: span.basis.shape[1] / len(span.basis), default=None)


def _support(draws: Tensor, probe: Tensor) -> Support | None:
    """Weak noise is better weighed than masked. The probe, made like the message, shows which."""
    largest = draws.abs().amax(0)
    is_quiet = largest < 1e-3 * largest.mean()
    if is_quiet.double().mean() < 0.05:
        return None
    is_drowned = probe[~is_quiet].abs().median() > 3 * probe[is_quiet].abs().median()
    return Support(is_quiet) if is_drowned else None


def _cleaned(layout: Layout, spans: Spans, vector: Tensor) -> Tensor:
    pairs = zip(spans, layout.parts(vector), strict=True)
    return torch.cat([(span.removed(t) if span else t).flatten() for span, t in pairs])


def _columns(tensor: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return tensor.reshape(-1, 1)
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)
