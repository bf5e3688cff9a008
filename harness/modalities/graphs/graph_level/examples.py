"""Whole graphs as examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ...examples import Examples, Index
from .inputs import GraphBatchInput

if TYPE_CHECKING:
    from torch_geometric.data import Data


@dataclass(frozen=True, eq=False)
class GraphBatchExamples(Examples):
    """Graphs and a target for each. A batch goes to the device of the targets."""

    graphs: Sequence["Data"]
    labels: Tensor
    inputs: GraphBatchInput

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        graphs = [graph for part in parts for graph in part.graphs]
        return cls(graphs, torch.cat([part.labels for part in parts]), parts[0].inputs)

    def __len__(self) -> int:
        return len(self.graphs)

    def subset(self, index: Index) -> "GraphBatchExamples":
        if isinstance(index, slice):
            return replace(self, graphs=self.graphs[index], labels=self.labels[index])
        graphs = [self.graphs[at] for at in index.tolist()]
        return replace(self, graphs=graphs, labels=self.labels[index])

    def batch(self, index: Index = slice(None)) -> Batch:
        """PyG's `Batch`, without the targets, and the targets."""
        from torch_geometric import data  # Slow to import, and images never need it.

        chosen = self.subset(index)
        return data.Batch.from_data_list(chosen.graphs).to(self.labels.device), chosen.labels

    def to(self, device: torch.device) -> "GraphBatchExamples":
        return replace(self, labels=self.labels.to(device))

    def description(self) -> GraphBatchInput:
        return self.inputs.with_count(len(self))

    def truth(self) -> Params:
        joined, labels = self.batch()
        structure = {"edge_index": joined.edge_index, "batch": joined.batch}
        return {"inputs": joined.x, "labels": labels, **structure}
