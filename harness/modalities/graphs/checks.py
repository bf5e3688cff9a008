"""Checks that the graph modules share."""

from numbers import Integral

import torch
from torch import Tensor

from ...core.errors import InputError


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(f"{name}: must be a positive integer, not {value!r}.")


def checked_edges(edge_index: Tensor, num_nodes: int) -> Tensor:
    """`edge_index` as int64, once it is known to join nodes that exist."""
    edges = torch.as_tensor(edge_index)
    if edges.ndim != 2 or len(edges) != 2:
        raise InputError(f"An edge index has the shape (2, edges), not {tuple(edges.shape)}.")
    if not edges.numel():
        return edges.long()
    if edges.is_floating_point() or edges.is_complex() or edges.dtype == torch.bool:
        raise InputError(f"An edge index holds integers, not {edges.dtype}.")
    edges = edges.long()
    if edges.min() < 0 or edges.max() >= num_nodes:
        position = int(((edges < 0) | (edges >= num_nodes)).any(0).nonzero()[0])
        source, target = edges[:, position].tolist()
        raise InputError(
            f"Edge {position} goes from node {source} to node {target}, but the nodes are "
            f"numbered 0 to {num_nodes - 1}."
        )
    return edges
