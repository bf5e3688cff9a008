"""A graph's labelled nodes as examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ...core.errors import InputError
from ...tasks.task import IGNORED
from ..examples import Examples, Index
from .inputs import GraphInput
from .neighbourhoods import adjacency_of, around, component_sizes, edges_among


@dataclass(frozen=True, eq=False)
class GraphExamples(Examples):
    """Some labelled nodes of a graph. Every subset and batch keeps the whole graph around them.

    Attributes:
        features: A row for each node. Batches are differentiable by it.
        edge_index: Sources above targets.
        nodes: The examples, in order.
        labels: The class of each of `nodes`.
    """

    features: Tensor
    edge_index: Tensor
    nodes: Tensor
    labels: Tensor

    @classmethod
    def of(cls, features: Tensor, edge_index: Tensor, labels: Tensor) -> "GraphExamples":
        """From a label for every node, `IGNORED` where it has none."""
        if labels.shape != features.shape[:1]:
            raise InputError(
                f"{len(features)} nodes need one label each, not the shape {tuple(labels.shape)}."
            )
        nodes = (labels != IGNORED).nonzero()[:, 0]
        return cls(features, edge_index, nodes, labels[nodes])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One graph with no edge between two parts. A node that two clients hold is there twice."""
        starts = accumulate((len(part.features) for part in parts), initial=0)
        placed = list(zip(parts, starts, strict=False))
        return cls(
            torch.cat([part.features for part in parts]),
            torch.cat([part.edge_index + start for part, start in placed], 1),
            torch.cat([part.nodes + start for part, start in placed]),
            torch.cat([part.labels for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.nodes)

    def subset(self, index: Index) -> "GraphExamples":
        return replace(self, nodes=self.nodes[index], labels=self.labels[index])

    def batch(self, index: Index = slice(None)) -> Batch:
        """PyG's `Data` with `x` and `edge_index` alone, and a target for every node."""
        from torch_geometric.data import Data  # Slow to import, and images never need it.

        chosen = self.subset(index)
        if not len(chosen):
            raise InputError("The batch has no labelled node, so its mean loss is undefined.")
        return Data(x=self.features, edge_index=self.edge_index), chosen._targets()

    def to(self, device: torch.device) -> "GraphExamples":
        tensors = self.features, self.edge_index, self.nodes, self.labels
        return GraphExamples(*(tensor.to(device) for tensor in tensors))

    def description(self) -> GraphInput:
        return GraphInput(self.features.shape[1])

    def truth(self) -> Params:
        return {"inputs": self.features, "labels": self._targets(), "edge_index": self.edge_index}

    def evaluation_batches(self) -> list[Index]:
        # Each batch would run the whole graph again.
        return [slice(None)]

    def sample(self, size: int, rng: np.random.Generator) -> "GraphExamples":
        """`size` connected nodes, found breadth first around a labelled one, and their edges."""
        if not self.features.is_cpu:
            return self.to(torch.device("cpu")).sample(size, rng).to(self.features.device)
        adjacency, nodes = adjacency_of(self.edge_index, len(self.features)), self.nodes.numpy()
        centre = int(rng.choice(nodes[component_sizes(adjacency)[nodes] >= size]))
        rows = torch.from_numpy(around(centre, size, adjacency, rng))
        edges = edges_among(rows, self.edge_index, len(self.features))
        return GraphExamples.of(self.features[rows], edges, self._targets()[rows])

    def largest_sample(self) -> int:
        adjacency = adjacency_of(self.edge_index, len(self.features))
        return int(component_sizes(adjacency)[self.nodes.numpy()].max())

    def _targets(self) -> Tensor:
        unlabelled = self.labels.new_full((len(self.features),), IGNORED)
        return unlabelled.index_put((self.nodes,), self.labels)
