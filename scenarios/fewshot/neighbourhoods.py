"""The parts of one graph that tasks reach, padded to one shape so that the tasks run as one."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

# A row as a list of its nonzero features costs about this many times more for each entry.
_COST_OF_SPARSE_ENTRY = 16
# One hub would make every task as large as its own. That is borne only while the stack is small.
_MOST_PADDING, _SMALL_STACK = 4, 2**24


class Hop(NamedTuple):
    """The edges of one layer, self-loops among them, from its input rows to its output rows.

    The last output row is spare: edges that are only padding end there.
    """

    sources: Tensor
    targets: Tensor
    own: Tensor
    """For each output row, the input row of the same node."""


class Neighbourhood(NamedTuple):
    """All that two layers read to reach some nodes, without labels."""

    features: Tensor
    columns: Tensor | None
    """If given, `features` lists only each row's values in these columns."""
    outer: Hop
    inner: Hop

    def to(self, device: torch.device) -> Self:
        columns = None if self.columns is None else self.columns.to(device)
        hops = (Hop(*(part.to(device) for part in hop)) for hop in (self.outer, self.inner))
        return type(self)(self.features.to(device), columns, *hops)


class Neighbourhoods:
    """Cuts them from a graph, in time that follows their size and not the graph's."""

    def __init__(self, features: Tensor, edge_index: Tensor) -> None:
        sources, targets = edge_index[:, edge_index[0] != edge_index[1]].numpy()
        loops = np.arange(len(features))
        sources, targets = np.concatenate([sources, loops]), np.concatenate([targets, loops])
        self._sources = sources[np.argsort(targets, kind="stable")]
        self._degrees = np.bincount(targets)
        self._ends = self._degrees.cumsum()
        self._features, self._columns = _compact(features)

    def around(self, sets: Tensor) -> Neighbourhood | None:
        """One for each row of node numbers, stacked. None if their sizes are too uneven."""
        near, inner = self._hop(list(sets.numpy()))
        edges = [int(self._degrees[nodes].sum()) for nodes in near]
        padded = len(edges) * max(edges)
        if padded > _MOST_PADDING * sum(edges) and padded * self._features.shape[1] > _SMALL_STACK:
            return None
        far, outer = self._hop(near)
        rows = _padded(far, 0)
        columns = None if self._columns is None else self._columns[rows]
        return Neighbourhood(self._features[rows], columns, outer, inner)

    def _hop(self, sets: Sequence[np.ndarray]) -> tuple[list[np.ndarray], Hop]:
        """The nodes whose messages reach each set, and the edges that carry them."""
        senders, sources, targets, own = [], [], [], []
        for nodes in sets:
            degrees = self._degrees[nodes]
            ends = degrees.cumsum()
            target = np.repeat(np.arange(len(nodes)), degrees)
            edges = np.arange(len(target)) + (self._ends[nodes] - ends)[target]
            reached, source = np.unique(self._sources[edges], return_inverse=True)
            senders.append(reached)
            sources.append(source)
            targets.append(target)
            own.append(source[ends - 1])  # A node's self-loop is its last edge.
        spare = max(map(len, sets))
        return senders, Hop(_padded(sources, 0), _padded(targets, spare), _padded(own, 0, extra=1))


def _padded(rows: Sequence[np.ndarray], fill: int, extra: int = 0) -> Tensor:
    table = np.full((len(rows), max(map(len, rows)) + extra), fill, dtype=np.int64)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(table)


def _compact(features: Tensor) -> tuple[Tensor, Tensor | None]:
    """Each row's nonzero values and their columns, if that is cheaper than the whole row."""
    most = max(1, int(np.count_nonzero(features.numpy(), axis=1).max()))
    if most * _COST_OF_SPARSE_ENTRY > features.shape[1]:
        return features, None
    sparse = csr_array(features.numpy())
    filled = torch.arange(most) < torch.from_numpy(np.diff(sparse.indptr))[:, None]
    values, columns = features.new_zeros(filled.shape), torch.zeros(filled.shape, dtype=torch.int64)
    values[filled], columns[filled] = (
        torch.from_numpy(sparse.data),
        torch.tensor(sparse.indices).long(),
    )
    return values, columns
