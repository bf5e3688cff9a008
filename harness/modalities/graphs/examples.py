"""A graph's labelled nodes as examples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ...core.errors import InputError
from ...tasks.task import IGNORED
from ..examples import Examples, Index
from .inputs import GraphInput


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

    def _targets(self) -> Tensor:
        unlabelled = self.labels.new_full((len(self.features),), IGNORED)
        return unlabelled.index_put((self.nodes,), self.labels)
