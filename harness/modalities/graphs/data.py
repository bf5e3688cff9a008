"""A graph in memory, and what each client of a federation gets of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from meta import Params

from ...core.errors import InputError
from ...data.dataset import LoadedData, digest_of
from ...tasks.task import IGNORED
from .examples import GraphExamples
from .inputs import GraphInput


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
        place = torch.full_like(self.labels, -1).index_put((rows,), torch.arange(len(rows)))
        edges = place[self.edge_index]
        kept = edges[:, (edges >= 0).all(0)]
        return GraphExamples.of(self.features[rows], kept, self.row_labels[rows])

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
        """Symmetric: which nodes an edge joins, in either direction."""
        count, ends = len(self.labels), self.edge_index.numpy()
        directed = sparse.csr_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count))
        return directed + directed.T

    def _in_whole_graph(self, chosen: Tensor) -> GraphExamples:
        return GraphExamples.of(self.features, self.edge_index, self.labels.where(chosen, IGNORED))
