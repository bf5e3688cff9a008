"""A graph attention network that gives one output for a whole graph."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.nn import GATConv
from torch_geometric.utils import scatter


class PooledGAT(nn.Module):
    """`GATConv` layers with ELU, pooling over each graph's nodes, then a linear head.

    Attention also sees the edges' features, if `edge_dim` says how many they have.
    """

    def __init__(
        self,
        in_features: int,
        edge_dim: int | None,
        outputs: int,
        *,
        hidden: int,
        heads: int,
        layers: int,
        pooling: str,
    ) -> None:
        super().__init__()
        sizes = [in_features] + [hidden * heads] * (layers - 1)
        self.convs = nn.ModuleList(GATConv(n, hidden, heads, edge_dim=edge_dim) for n in sizes)
        self.head = nn.Linear(hidden * heads, outputs)
        self.pooling = pooling

    def forward(self, graphs: Batch) -> Tensor:
        nodes = graphs.x
        for conv in self.convs:
            nodes = F.elu(conv(nodes, graphs.edge_index, graphs.edge_attr))
        return self.head(scatter(nodes, graphs.batch, 0, graphs.num_graphs, self.pooling))
