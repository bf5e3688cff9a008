"""The network for tasks on a graph's nodes."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from .networks import NETWORKS, Network


@NETWORKS.register("gat")
class NodeGAT(Network):
    """`harness.GAT`, read at a task's nodes.

    The second layer is the head, and starts at zero. One inner step then makes each class's
    weights its mean hidden state, so training starts from a prototype classifier.
    """

    hidden: PositiveInt = 8
    heads: PositiveInt = 8
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.4

    def build(self, input_shape: tuple[int, ...], outputs: int) -> "AtNodes":
        from harness.modalities.graphs.gat import GAT  # PyG is slow to import.

        gat = GAT(input_shape[0], outputs, **dict(self))
        nn.init.zeros_(gat.conv2.lin.weight)
        return AtNodes(gat.conv1, gat.conv2)


class AtNodes(nn.Module):
    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, data: Any) -> Tensor:
        hidden = nn.functional.elu(self.encoder(data.x, data.edge_index))
        return self.head(hidden, data.edge_index)[data.nodes]
