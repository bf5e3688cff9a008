"""A graph in memory, and what each client of a federation gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from meta import Params

from ...core.errors import InputError
from ...core.randomness import numpy_stream
from ...core.registry import SettingError
from ...data.dataset import LoadedData, digest_of
from ...tasks.task import IGNORED
from ..examples import Examples
from .candidate_pool import NodePool
from .examples import GraphExamples
from .inputs import GraphInput
from .neighbourhoods import adjacency_of, around, edges_among

VICTIM_NODES = 10


@dataclass(frozen=True, eq=False)
class GraphData(LoadedData):
    """Its rows are all the nodes. A client gets the labels of training nodes alone.

    Attributes:
        features: A row for each node.
        edge_index: Sources above targets, sorted, without repeats or self loops.
        labels: Each node's class, or `IGNORED`.
        train: Marks the training nodes, as `validation` and `test` do theirs. All are labelled.
    """

    test_is_public = False  # Test nodes lie in clients' parts, and are scored among their nodes.

    features: Tensor
    edge_index: Tensor
    labels: Tensor
    train: Tensor
    validation: Tensor
    test: Tensor
    class_names: Sequence[str]
    credit: str = ""

    @property
    def inputs(self) -> GraphInput:
        return GraphInput(self.features.shape[1])

    @property
    def row_labels(self) -> Tensor:
        return self.labels.where(self.train, IGNORED)

    def shard(self, rows: Tensor) -> GraphExamples:
        """The nodes `rows` and the edges among them."""
        edges = edges_among(rows, self.edge_index, len(self.labels))
        return GraphExamples.of(self.features[rows], edges, self.row_labels[rows])

    def test_examples(self) -> GraphExamples:
        return self._in_whole_graph(self.test)

    def validation_examples(self) -> GraphExamples:
        if not self.validation.any():
            raise InputError("The graph has no validation nodes.")
        return self._in_whole_graph(self.validation)

    def public_knowledge(self) -> Params:
        counts = self.labels[self.test].bincount(minlength=len(self.class_names))
        return {
            "mean_features": self.features[self.test].mean(0),
            "class_shares": counts / counts.sum(),
        }

    def draw_victims(self, count: int, size: int, seed: int) -> tuple[list[Examples], Params]:
        """Each holds a breadth-first sample of `size` nodes, with all their labels."""
        labelled = replace(self, train=self.labels != IGNORED)
        centres, nodes = int(labelled.train.sum()), len(self.labels)
        if count > centres:
            raise SettingError("victims", f"each needs a labelled node, and there are {centres:,}.")
        if size > max(nodes, VICTIM_NODES):
            raise SettingError("examples", f"the graph has only {nodes:,} nodes.")
        samples = labelled.neighbourhoods(count, size, numpy_stream(seed, "victims"))
        return [labelled.shard(torch.from_numpy(rows)) for rows in samples], self.public_knowledge()

    def candidate_pool(self) -> NodePool:
        return NodePool(self)

    def neighbourhoods(self, count: int, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Up to `size` nodes, found breadth first, around each of `count` training nodes."""
        adjacency = self.adjacency()
        centres = rng.choice(np.flatnonzero(self.train.numpy()), count, replace=False).tolist()
        return [around(centre, size, adjacency, rng) for centre in centres]

    def partition_facts(self, shards: Sequence[np.ndarray]) -> dict[str, Any]:
        """An edge is cut if no client holds both its ends. Its two directions count as one."""
        ends = self.edge_index.sort(0).values
        count = len(self.labels)
        low, high = np.divmod(np.unique((ends[0] * count + ends[1]).numpy()), count)
        nodes = np.concatenate(shards)
        clients = np.arange(len(shards)).repeat([len(rows) for rows in shards])
        held = sparse.csr_array((np.ones(len(nodes), bool), (nodes, clients)), (count, len(shards)))
        holders = np.diff(held.indptr)
        return {
            "edges": len(low),
            "cut_edges": int(((held[low] * held[high]).sum(1) == 0).sum()),
            "nodes": count,
            "held_nodes": int((holders > 0).sum()),
            "shared_nodes": int((holders > 1).sum()),
        }

    def digest(self) -> str:
        splits = self.train, self.validation, self.test
        return digest_of(self.features, self.edge_index, self.labels, *splits)

    def adjacency(self) -> sparse.csr_array:
        return adjacency_of(self.edge_index, len(self.labels))

    def _in_whole_graph(self, chosen: Tensor) -> GraphExamples:
        return GraphExamples.of(self.features, self.edge_index, self.labels.where(chosen, IGNORED))
