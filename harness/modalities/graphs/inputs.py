"""What a server knows of a client's graph."""

from typing import TYPE_CHECKING, Any

import torch
from pydantic import PositiveInt

from ..inputs import INPUTS, Inputs

if TYPE_CHECKING:
    from torch_geometric.data import Data


@INPUTS.register("graph")
class GraphInput(Inputs):
    """A graph whose nodes have `num_features` features each. How many nodes it has is private."""

    noun = "node"
    coupling = "a node also shapes its neighbours' gradients, which DP-SGD does not bound."

    num_features: PositiveInt

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features=num_features)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (self.num_features,)

    def factory_keywords(self) -> dict[str, Any]:
        return dict.fromkeys(("num_features", "in_channels"), self.num_features)

    def placeholder(self, count: int = 2) -> "Data":
        """A ring of `count` nodes."""
        from torch_geometric.data import Data  # Slow to import, and images never need it.

        nodes = torch.arange(count)
        ring = torch.stack([nodes, nodes.roll(1)])
        return Data(x=torch.zeros(count, self.num_features), edge_index=ring)
