"""Partition a graph with METIS, which is handed only input that it survives."""

import heapq

import numpy as np
import pymetis
import torch
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from ...core.errors import InputError
from ...core.randomness import derive_seed
from .checks import check_count, checked_edges


def metis_parts(
    edge_index: Tensor, num_nodes: int, parts: int, *, recursive: bool = False, seed: int = 0
) -> Tensor:
    """Each node's part, from 0 to `parts - 1`, with few edges between parts and no part empty.

    Args:
        edge_index: Sources over targets. Directions, repeats and self loops play no role.
        num_nodes: Counts the nodes without edges too.
        parts: At most `num_nodes`.
        recursive: Bisect recursively instead of cutting k ways at once.
        seed: The same seed gives the same parts.

    Examples:
        >>> two_pairs = torch.tensor([[0, 2], [1, 3]])
        >>> metis_parts(two_pairs, num_nodes=4, parts=2).bincount().tolist()
        [2, 2]
    """
    check_count("num_nodes", num_nodes)
    check_count("parts", parts)
    if parts > num_nodes:
        raise InputError(f"parts: {parts} parts are more than the graph's {num_nodes} nodes.")
    edges = checked_edges(edge_index, num_nodes)
    graph = _simple_graph(edges.cpu().numpy(), num_nodes)
    if parts in (1, num_nodes) or not graph.nnz:
        return torch.arange(num_nodes, device=edges.device) * parts // num_nodes
    index_type = pymetis.zero_copy_dtype()
    found = pymetis.part_graph(
        int(parts),
        pymetis.CSRAdjacency(graph.indptr.astype(index_type), graph.indices.astype(index_type)),
        recursive=bool(recursive),
        # Hashed, since METIS treats the seeds 0 and 1 alike.
        options=pymetis.Options(seed=derive_seed(seed, "metis") % 2**31),
    )
    part_of = np.array(found.vertex_part, dtype=np.int64)
    _fill_empty_parts(part_of, parts, graph)
    return torch.from_numpy(part_of).to(edges.device)


def _simple_graph(edges: np.ndarray, num_nodes: int) -> sparse.csr_array:
    """Symmetric, or METIS crashes, and without self loops, with which it cuts worse."""
    sources, targets = edges
    directed = sparse.csr_array((sources != targets, (sources, targets)), (num_nodes, num_nodes))
    directed.eliminate_zeros()
    return directed + directed.T


def _fill_empty_parts(part_of: np.ndarray, parts: int, graph: sparse.csr_array) -> None:
    """Give each empty part half of the largest one."""
    sizes = np.bincount(part_of, minlength=parts)
    if sizes.all():
        return
    # In this order neighbours lie close together, so that halving a part cuts few edges.
    order = reverse_cuthill_mckee(graph, symmetric_mode=True)
    members = np.split(order[np.argsort(part_of[order], kind="stable")], sizes.cumsum()[:-1])
    by_size = [(-size, part) for part, size in enumerate(sizes) if size]
    heapq.heapify(by_size)
    for empty in np.flatnonzero(sizes == 0).tolist():
        _, largest = heapq.heappop(by_size)
        members[largest], members[empty] = np.array_split(members[largest], 2)
        part_of[members[empty]] = empty
        for part in (largest, empty):
            heapq.heappush(by_size, (-len(members[part]), part))
