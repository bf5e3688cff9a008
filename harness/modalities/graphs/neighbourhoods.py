"""Connected parts of a graph."""

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from torch import Tensor


def adjacency_of(edge_index: Tensor, count: int) -> sparse.csr_array:
    """Symmetric: which of `count` nodes an edge joins, in either direction."""
    ends = edge_index.numpy()
    directed = sparse.csr_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count))
    return directed + directed.T


def component_sizes(adjacency: sparse.csr_array) -> np.ndarray:
    """For each node, how many nodes can be reached from it, itself included."""
    _, components = connected_components(adjacency, directed=False)
    return np.bincount(components)[components]


def edges_among(rows: Tensor, edge_index: Tensor, count: int) -> Tensor:
    """The edges that join two of `rows`, with each end numbered by its place there."""
    place = torch.full((count,), -1).index_put((rows,), torch.arange(len(rows)))
    edges = place[edge_index]
    return edges[:, (edges >= 0).all(0)]


def around(
    centre: int, size: int, adjacency: sparse.csr_array, rng: np.random.Generator
) -> np.ndarray:
    """Up to `size` nodes, found breadth first from `centre`."""
    found, seen = [centre], {centre}
    for node in found:
        if len(found) >= size:
            break
        neighbours = adjacency.indices[adjacency.indptr[node] : adjacency.indptr[node + 1]]
        new = [other for other in rng.permutation(neighbours).tolist() if other not in seen]
        found += new
        seen.update(new)
    return np.sort(found[:size])
