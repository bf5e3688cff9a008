"""The graph attention network."""

import math

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

from ...core.errors import InputError
from ...core.memory import check_memory
from ...models.sizes import TRAINING_COPIES
from .checks import check_count


class GAT(nn.Module):
    """A graph attention network, from node features to class logits.

    It has two PyG `GATConv` layers, `conv1` and `conv2`, with ELU between them. On dense features
    it runs through `meta` up to the third derivative.

    Args:
        in_features: Features of a node.
        classes: Logits of a node.
        hidden: Units of one head in the first layer, which concatenates its heads.
        heads: Heads of each layer. The second averages them.
        negative_slope: Of the leaky ReLU on attention scores.
        dropout: The share of attention weights dropped in training.
        feature_dropout: The share of each layer's inputs dropped in training.

    Examples:
        >>> import torch
        >>> graph = Data(x=torch.rand(3, 5), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> GAT(in_features=5, classes=2)(graph).shape
        torch.Size([3, 2])

    Velickovic et al., "Graph Attention Networks", 2018.
    """

    def __init__(
        self,
        in_features: int,
        classes: int,
        hidden: int = 8,
        heads: int = 8,
        negative_slope: float = 0.2,
        dropout: float = 0.4,
        feature_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = {"in_features": in_features, "classes": classes, "hidden": hidden, "heads": heads}
        for name, size in sizes.items():
            check_count(name, size)
        for name, share in {"dropout": dropout, "feature_dropout": feature_dropout}.items():
            if not 0 <= share < 1:
                raise InputError(f"{name}: must be at least 0 and below 1, not {share!r}.")
        if not math.isfinite(negative_slope):
            raise InputError(f"negative_slope: must be a finite number, not {negative_slope!r}.")
        in_features, classes, hidden, heads = map(int, sizes.values())
        check_memory(
            TRAINING_COPIES * 4 * hidden * heads * (in_features + heads * classes),
            f"Training a GAT from {in_features:,} features to {classes:,} classes",
            f"Lower hidden ({hidden}) or heads ({heads}).",
        )
        shared = {"heads": heads, "negative_slope": negative_slope, "dropout": dropout}
        self.conv1 = GATConv(in_features, hidden, **shared)
        self.conv2 = GATConv(hidden * heads, classes, concat=False, **shared)
        self.feature_dropout = feature_dropout

    def forward(self, data: Data) -> Tensor:
        """The logits of every node, from `data.x` and `data.edge_index` (sources over targets)."""
        hidden = F.elu(self.conv1(self._thinned(data.x), data.edge_index))
        return self.conv2(self._thinned(hidden), data.edge_index)

    def _thinned(self, features: Tensor) -> Tensor:
        if not (self.training and self.feature_dropout):
            return features
        return F.dropout(features, self.feature_dropout)
