"""Ways to solve a stage's deterministic code for its input. None is believed without a trial."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from .trials import Layout, Map, is_affine, straight_through

_PROBE = 0.5
"""The size of the entries that find a map's structure. Most functions are defined there."""
_WIDENINGS, _HALVINGS = 40, 34
_LARGEST_BLOCK, _LARGEST_JACOBIAN = 4096, 2**25


class Inverse(ABC):
    @abstractmethod
    def solve(self, sent: Tensor) -> Tensor:
        """An input from which the stage makes `sent`, or something near it."""

    @abstractmethod
    def linearised(self, at: Tensor) -> tuple[Map, Map]:
        """The stage, differentiably, and a linear map that about undoes its derivative `at`."""

    def sources(self, entries: Tensor) -> Tensor | None:
        """These flags in the input's order, if each output depends on one input alone."""
        return None


@dataclass(frozen=True, eq=False)
class Shuffle(Inverse):
    """The order and the signs of a map in which each output follows one input up or down.

    Attributes:
        places: For each input, the output that it moves.
        signs: For each input, in which direction.
    """

    function: Map
    places: Tensor
    signs: Tensor

    @classmethod
    def of(cls, function: Map, like: Tensor) -> "Shuffle | None":
        """Negate the inputs whose index has some bit: each output then spells out its source."""
        base = torch.full_like(like, _PROBE)
        high, low = function(base), function(-base)
        index = torch.arange(len(like), device=like.device)
        source, is_fixed = torch.zeros_like(index), high == low
        for bit in range((len(like) - 1).bit_length()):
            out = function(base.where(index >> bit & 1 == 0, -base))
            if not ((out == low) | (out == high)).all():
                return None
            source |= (out == low).long() << bit
        source = source.where(~is_fixed, index)
        places = source.argsort()
        if not torch.equal(source[places], index):
            return None
        return cls(function, places, 1 - 2 * (high < low)[places].to(like))

    def solve(self, sent: Tensor) -> Tensor:
        return self.signs * sent[self.places]

    def linearised(self, at: Tensor) -> tuple[Map, Map]:
        source = self.places.argsort()
        return lambda vector: (self.signs * vector)[source], self.solve

    def sources(self, entries: Tensor) -> Tensor:
        return entries[self.places]


class Entrywise(Inverse):
    """Solves for all entries at once by bisection, which asks only that each is monotone."""

    def __init__(self, shuffle: Shuffle, layout: Layout) -> None:
        self._shuffle, self._layout = shuffle, layout
        self._origin = self._rising(torch.zeros_like(shuffle.signs))

    def solve(self, sent: Tensor) -> Tensor:
        goal = self._shuffle.solve(sent)
        secant = (goal - self._origin) / self._slope(0 * goal, torch.full_like(goal, _PROBE))
        rounding = 4 * self._layout.eps * (goal.abs() + self._origin.abs())
        if ((self._rising(secant) - goal).abs() <= rounding).all():
            return secant
        side = (goal - self._origin).sign()

        def is_short(sizes: Tensor) -> Tensor:
            return side * self._rising(side * sizes) < side * goal

        low, high = torch.zeros_like(goal), self._layout.typical(secant.nan_to_num(0, 0, 0))
        for _ in range(_WIDENINGS):
            if not (short := is_short(high)).any():
                break
            high = high.where(~short, 8 * high)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_below = is_short(middle)
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        # Noise may have taken an entry out of the map's range, and then it says nothing.
        return (side * high).where(~short, 0)

    def linearised(self, at: Tensor) -> tuple[Map, Map]:
        # A wide secant, since a cube has no slope at zero and a tanh none far from it.
        slope = self._slope(at, self._layout.typical(at))
        slope = slope.maximum(1e-3 * self._layout.typical(slope))
        forward, back = self._shuffle.linearised(at)
        stage = straight_through(self._shuffle.function, lambda change: forward(slope * change))
        return stage, lambda change: back(change) / slope

    def sources(self, entries: Tensor) -> Tensor:
        return self._shuffle.sources(entries)

    def _rising(self, vector: Tensor) -> Tensor:
        return self._shuffle.solve(self._shuffle.function(vector))

    def _slope(self, at: Tensor, width: Tensor) -> Tensor:
        return (self._rising(at + width) - self._rising(at - width)) / (2 * width)


@dataclass(frozen=True, eq=False)
class Blocks(Inverse):
    """An affine map that mixes entries within small groups, with its matrices read off by trial.

    Attributes:
        groups: For each tensor, a row of indices for each of its groups.
        matrices: For each tensor, one that all its groups share, or one for each.
    """

    origin: Tensor
    groups: list[Tensor]
    matrices: list[Tensor]
    inverses: list[Tensor]

    @classmethod
    def of(cls, function: Map, layout: Layout, like: Tensor, shared: bool) -> "Blocks | None":
        if not is_affine(function, layout, like):
            return None
        origin = function(torch.zeros_like(like))
        groups = _mixed_groups(function, layout, origin)
        entries = sum(
            group.shape[1] * (group.shape[1] if shared else group.numel()) for group in groups
        )
        if entries > _LARGEST_JACOBIAN or max(g.shape[1] for g in groups) > _LARGEST_BLOCK:
            return None
        if not shared and all(len(group) == 1 for group in groups):
            return None
        matrices = _matrices(lambda vector: function(vector) - origin, like, groups, shared)
        inverses = [torch.linalg.inv(matrix.double()).to(matrix) for matrix in matrices]
        return cls(origin, groups, matrices, inverses)

    def solve(self, sent: Tensor) -> Tensor:
        return self._times(self.inverses, sent - self.origin)

    def linearised(self, at: Tensor) -> tuple[Map, Map]:
        return (
            lambda vector: self.origin + self._times(self.matrices, vector),
            lambda change: self._times(self.inverses, change),
        )

    def _times(self, matrices: list[Tensor], vector: Tensor) -> Tensor:
        product = torch.zeros_like(vector)
        for group, matrix in zip(self.groups, matrices, strict=True):
            rows = vector[group].view(len(matrix), -1, group.shape[1])
            product[group] = (rows @ matrix).view(group.shape)
        return product


def _mixed_groups(function: Map, layout: Layout, origin: Tensor) -> list[Tensor]:
    """Along an axis that is not mixed, a change to some slices leaves the others as they were."""
    index = torch.arange(len(origin), device=origin.device)
    groups, noise = [], layout.noise(5)
    for own in layout.parts(index):
        mixed = []
        for axis, size in enumerate(own.shape):
            half = torch.randperm(size, generator=torch.Generator().manual_seed(0))[: -(-size // 2)]
            is_moved = torch.zeros_like(index, dtype=torch.bool)
            is_moved[own.index_select(axis, half.to(own.device))] = True
            has_spread = (function(noise * is_moved) != origin) & ~is_moved
            if has_spread.sum() > has_spread[own].sum():
                return [index[None]]
            if has_spread.any():
                mixed.append(axis)
        apart = [axis for axis in range(own.dim()) if axis not in mixed]
        width = torch.Size(own.shape[axis] for axis in mixed).numel()
        groups.append(own.permute(apart + mixed).reshape(-1, width))
    return groups


def _matrices(linear: Map, like: Tensor, groups: list[Tensor], shared: bool) -> list[Tensor]:
    """One run gives a row for each group, so groups that share their matrix need few runs."""
    strides = [len(group) if shared else 1 for group in groups]
    rows: list[list[Tensor]] = [[] for _ in groups]
    runs = [-(-group.shape[1] // stride) for group, stride in zip(groups, strides, strict=True)]
    for run in range(max(runs)):
        units = torch.zeros_like(like)
        for group, stride in zip(groups, strides, strict=True):
            members = torch.arange(len(group), device=like.device)
            units[group[members, (run * stride + members % stride) % group.shape[1]]] = 1
        out = linear(units)
        for group, own, needed in zip(groups, rows, runs, strict=True):
            if run < needed:
                own.append(out[group])
    if shared:
        return [torch.cat(own)[None, : own[0].shape[1]] for own in rows]
    return [torch.stack(own, 1) for own in rows]
