"""What a server knows of a client's graphs."""

from typing import TYPE_CHECKING, Any, Self

import torch
from pydantic import NonNegativeInt, PositiveInt

from ...inputs import INPUTS, Inputs
from ..inputs import GraphInput

if TYPE_CHECKING:
    from torch_geometric.data import Batch


@INPUTS.register("graphs")
class GraphBatchInput(Inputs):
    """`count` graphs, fed as one PyG `Batch`. How many nodes and edges they have is private."""

    noun = "graph"

    num_features: PositiveInt
    num_edge_features: NonNegativeInt = 0
    count: PositiveInt = 1

    @property
    def known_count(self) -> int:
        return self.count

    def with_count(self, count: int) -> Self:
        return self.model_copy(update={"count": count})

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (self.num_features,)

    def factory_keywords(self) -> dict[str, Any]:
        edges = {"edge_dim": self.num_edge_features or None}
        return GraphInput(self.num_features).factory_keywords() | edges

    def placeholder(self, count: int = 2) -> "Batch":
        """Rings of three nodes."""
        from torch_geometric.data import Batch  # Slow to import, and images never need it.

        ring = GraphInput(self.num_features).placeholder(3)
        if self.num_edge_features:
            ring.edge_attr = torch.zeros(ring.num_edges, self.num_edge_features)
        return Batch.from_data_list([ring] * count)
