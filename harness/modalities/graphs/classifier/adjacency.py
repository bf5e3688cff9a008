"""Read a graph in any of its usual forms."""

import warnings
from typing import Any

import numpy as np
import torch
from scipy import sparse

from ....core.errors import InputError
from ..checks import checked_edges
from .arrays import from_torch


def read_adjacency(adj: Any, num_nodes: int) -> sparse.csr_array:
    """The `incoming` matrix of a graph in which a non-zero `adj[i, j]` is an edge from i to j."""
    matrix = from_torch(adj)
    if not sparse.issparse(matrix):
        try:
            matrix = np.asarray(matrix)
        except ValueError:
            raise InputError("adj has rows of different lengths.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            "adj must be a square matrix of numbers or an edge index of the shape (2, edges), not "
            f"a {type(adj).__name__} of the shape {matrix.shape} and the type {matrix.dtype}."
        )
    if matrix.shape == (num_nodes, num_nodes):
        sources, targets = _entries(matrix)
        if not sparse.issparse(matrix):
            _warn_of_doubt(matrix, sources, targets)
        return incoming(sources, targets, num_nodes)
    if not sparse.issparse(matrix) and len(matrix) == 2:
        sources, targets = checked_edges(torch.from_numpy(matrix.copy()), num_nodes).numpy()
        return incoming(sources, targets, num_nodes)
    raise InputError(_wrong_shape(*matrix.shape, num_nodes=num_nodes))


def incoming(sources: np.ndarray, targets: np.ndarray, num_nodes: int) -> sparse.csr_array:
    """A matrix whose row i marks i itself and each node with an edge to i, once and in order."""
    nodes = np.arange(num_nodes)
    index_type = sparse.get_index_dtype(maxval=len(sources) + num_nodes)
    rows = np.concatenate([targets, nodes], dtype=index_type)
    columns = np.concatenate([sources, nodes], dtype=index_type)
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (num_nodes, num_nodes))


def edge_index_of(graph: sparse.csr_array) -> torch.Tensor:
    """The edges of an `incoming` matrix, without its self loops."""
    targets, sources = graph.tocoo().coords
    real = sources != targets
    return torch.from_numpy(np.stack([sources[real], targets[real]], dtype=np.int64))


def _entries(matrix: Any) -> tuple[np.ndarray, ...]:
    if sparse.issparse(matrix):
        matrix = matrix.tocoo()
    if not np.isfinite(matrix.data if sparse.issparse(matrix) else matrix).all():
        raise InputError("adj contains NaN or infinity. Mark a missing edge with 0.")
    return matrix.nonzero()


def _warn_of_doubt(matrix: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    count, between = len(matrix), sources != targets
    if count == 2 and matrix.dtype.kind in "iu" and np.isin(matrix, (0, 1)).all():
        as_index = {source for source, target in matrix.T if source != target}
        if as_index != set(sources[between]):
            warnings.warn(
                "adj is read as a 2 x 2 matrix, and as an edge index it would be another graph. "
                "Pass a sparse matrix to leave no doubt.",
                stacklevel=4,
            )
    elif between.sum() == count * (count - 1) and len(np.unique(matrix[0, 1:])) > 1:
        warnings.warn(
            "adj joins every pair of nodes, and its weights are not used. Of distances or "
            "similarities, keep each node's nearest and set the rest to 0.",
            stacklevel=4,
        )


def _wrong_shape(rows: int, columns: int, *, num_nodes: int) -> str:
    if rows == columns:
        return f"adj has {rows} nodes, but X has {num_nodes} rows."
    message = f"adj must be square, with a row and a column for each node, not {rows} x {columns}."
    if columns == 2:
        return f"{message} If it lists edges, pass its transpose."
    return (
        f"{message} scikit-learn's cross-validation slices rows only: to cross-validate on a "
        "given graph, use harness.OnGraph."
    )
