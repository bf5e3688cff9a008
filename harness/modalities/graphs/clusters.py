"""Cluster-GCN batches: a few METIS parts at a time, with the edges between them."""

import copy
import hashlib
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pymetis
import torch
from torch import Tensor
from torch_geometric.data import Data

from ...core.errors import InputError
from ...core.randomness import torch_stream
from ...core.storage import load_tensors, save_tensors
from .checks import check_count, checked_edges
from .metis import metis_parts

FILE_KIND = "partition"


class ClusterBatches:
    """An iterable of subgraphs that holds every node once, in new groups on each pass.

    METIS cuts the graph into parts with few edges between them, and each batch is a few parts with
    all the edges among them. A batch keeps isolated nodes, the node and edge attributes of `data`
    and the directions of its edges. Its `n_id` and `e_id` are positions in `data`, unless `data`
    has attributes of those names. If the graph has as many edges as nodes, an edge attribute needs
    "edge" in its name, as in PyG.

    METIS sees a symmetric copy without self loops, and a part that it leaves empty gets half of the
    largest. The batches equal those of PyG's `ClusterLoader`, which is not used because it fails on
    a batch without edges.

    Args:
        data: The graph, on the CPU. It is not changed.
        parts: How many parts to cut it into. More parts than nodes raise a `ValueError`.
        parts_per_batch: How many of them form a batch.
        recursive: Bisect recursively instead of cutting k ways at once.
        seed: Decides the parts and the groups.
        cache_dir: A folder that keeps each partition as a safetensors file, named by a hash of the
            edges and these settings. A damaged file is replaced, with a warning.

    Attributes:
        part_of: Each node's part, on the CPU.
        cut_edges: The pairs of nodes that are joined, in either direction, across two parts.

    Examples:
        >>> chain = Data(x=torch.rand(6, 2), edge_index=torch.arange(6).unfold(0, 2, 1).T)
        >>> batches = ClusterBatches(chain, parts=2)
        >>> batches.cut_edges, [batch.num_nodes for batch in batches]
        (1, [3, 3])

    Chiang et al., "Cluster-GCN", 2019.
    """

    def __init__(
        self,
        data: Data,
        parts: int,
        parts_per_batch: int = 1,
        *,
        recursive: bool = False,
        seed: int = 0,
        cache_dir: str | Path | None = None,
    ) -> None:
        check_count("parts", parts)
        check_count("parts_per_batch", parts_per_batch)
        if parts_per_batch > parts:
            raise InputError(f"parts_per_batch: {parts_per_batch} is more than the {parts} parts.")
        if data.edge_index is None:
            raise InputError("The graph has no edge_index.")
        count = data.num_nodes
        edges = checked_edges(data.edge_index, count).cpu()
        if cache_dir is None:
            self.part_of = metis_parts(edges, count, parts, recursive=recursive, seed=seed)
        else:
            self.part_of = _cached_parts(Path(cache_dir), edges, count, parts, recursive, seed)
        self.cut_edges = _count_cut(edges, self.part_of)
        self._data, self._edges = data, edges
        self._parts, self._parts_per_batch = int(parts), int(parts_per_batch)
        self._nodes_of = _members(self.part_of, self._parts)
        self._edges_from = _members(self.part_of[edges[0]], self._parts)
        self._generator = torch_stream(seed, "cluster batches")

    def __iter__(self) -> Iterator[Data]:
        order = torch.randperm(self._parts, generator=self._generator)
        return (self._batch(group.tolist()) for group in order.split(self._parts_per_batch))

    def __len__(self) -> int:
        return math.ceil(self._parts / self._parts_per_batch)

    def _batch(self, group: list[int]) -> Data:
        # PyG's ClusterLoader fails on a batch without edges, and on attributes that are lists.
        nodes = torch.cat([self._nodes_of[part] for part in group])
        leaving = torch.cat([self._edges_from[part] for part in group])
        place = torch.full_like(self.part_of, -1)
        place[nodes] = torch.arange(len(nodes))
        edges = leaving[place[self._edges[1, leaving]] >= 0]
        batch = copy.copy(self._data)
        device = self._data.edge_index.device
        batch.n_id, batch.e_id = nodes.to(device), edges.to(device)
        for key, value in self._data.items():
            # By name too, since lengths tell nothing when there are as many edges as nodes.
            if key == "e_id" or (key != "edge_index" and self._data.is_edge_attr(key)):
                batch[key] = _select(value, edges, self._data.__cat_dim__(key, value))
            elif key != "edge_index" and self._data.is_node_attr(key):
                batch[key] = _select(value, nodes, self._data.__cat_dim__(key, value))
        batch.edge_index, batch.num_nodes = place[self._edges[:, edges]].to(device), len(nodes)
        return batch


def _members(part_of: Tensor, parts: int) -> tuple[Tensor, ...]:
    return part_of.argsort(stable=True).split(part_of.bincount(minlength=parts).tolist())


def _select(values: Any, chosen: Tensor, dim: int) -> Any:
    if isinstance(values, np.ndarray):
        return values.take(chosen.numpy(), dim)
    if not isinstance(values, Tensor):
        return [values[position] for position in chosen.tolist()]
    chosen = chosen.to(values.device)
    if values.layout == torch.strided:
        return values.index_select(dim, chosen)
    return values.to_sparse_coo().index_select(0, chosen)


def _count_cut(edges: Tensor, part_of: Tensor) -> int:
    sources, targets = edges[:, part_of[edges[0]] != part_of[edges[1]]]
    pairs = (sources.minimum(targets) * len(part_of) + sources.maximum(targets)).numpy()
    pairs.sort()
    return int((pairs[1:] != pairs[:-1]).sum()) + bool(len(pairs))


def _cached_parts(
    folder: Path, edges: Tensor, num_nodes: int, parts: int, recursive: bool, seed: int
) -> Tensor:
    settings = f"{num_nodes} {parts} {bool(recursive)} {seed} {pymetis.version}\n"
    digest = hashlib.sha256(settings.encode())
    digest.update(edges.contiguous().numpy().ravel().data)
    key = digest.hexdigest()
    path = folder.expanduser() / f"partition-{key[:32]}.safetensors"
    if path.exists():
        try:
            return _read_parts(path, key, num_nodes, parts)
        except InputError as error:
            warnings.warn(f"Partitioning afresh, since {error}", stacklevel=3)
    part_of = metis_parts(edges, num_nodes, parts, recursive=recursive, seed=seed)
    try:
        save_tensors(path, FILE_KIND, {"part_of": part_of}, {"key": key})
    except OSError as error:
        raise InputError(f"cache_dir: {folder} cannot be written to: {error}") from None
    return part_of


def _read_parts(path: Path, key: str, num_nodes: int, parts: int) -> Tensor:
    tensors, header = load_tensors(path, FILE_KIND)
    part_of = tensors.get("part_of", torch.empty(0))
    fits = header.get("key") == key and (part_of.dtype, part_of.shape) == (torch.long, (num_nodes,))
    if not fits or not part_of.unique().equal(torch.arange(parts)):
        raise InputError(f"{path} does not hold a partition of this graph.")
    return part_of
