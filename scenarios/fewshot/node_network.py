"""The network for tasks on a graph's nodes."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from .neighbourhoods import Hop, Neighbourhood
from .networks import NETWORKS, Network


@NETWORKS.register("gat")
class NodeGAT(Network):
    """`harness.GAT`, read at a task's nodes.

    The second layer is the head, and starts at zero. One inner step then makes each class's
    weights its mean hidden state, so training starts from a prototype classifier.

    Args:
        hidden: The units of each attention head in the first layer.
        heads: The number of those heads.
        dropout: The rate of dropout in training.
        head: "linear" averages over a node's neighbours with equal weights, in place of the
            second layer's attention, and ends in an `nn.Linear`.
    """

    hidden: PositiveInt = 8
    heads: PositiveInt = 8
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.4
    head: Literal["attention", "linear"] = Field(
        default="attention", exclude_if=lambda head: head == "attention"
    )

    def build(self, input_shape: tuple[int, ...], outputs: int) -> "AtNodes":
        from harness.modalities.graphs.gat import GAT  # PyG is slow to import.

        gat = GAT(input_shape[0], outputs, self.hidden, self.heads, dropout=self.dropout)
        if self.head == "attention":
            nn.init.zeros_(gat.conv2.lin.weight)
            return AtNodes(gat.conv1, gat.conv2)
        head = nn.Linear(self.hidden * self.heads, outputs)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return AtNodes(gat.conv1, head)


class AtNodes(nn.Module):
    """Takes a `Neighbourhood`, or a PyG graph whose `nodes` say where it is read."""

    def __init__(self, encoder: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = head

    def forward(self, data: Any) -> Tensor:
        if not isinstance(data, Neighbourhood):
            return self._by_pyg(data)
        messages = _projected(self.encoder, data.features, data.columns)
        hidden = F.elu(_attended(self.encoder, messages, data.outer))
        if isinstance(self.head, nn.Linear):
            return self.head(_averaged(hidden, data.inner))
        return _attended(self.head, _projected(self.head, hidden, None), data.inner)

    def _by_pyg(self, data: Any) -> Tensor:
        from torch_geometric.nn import SimpleConv

        hidden = F.elu(self.encoder(data.x, data.edge_index))
        if not isinstance(self.head, nn.Linear):
            return self.head(hidden, data.edge_index)[data.nodes]
        edges = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
        return self.head(SimpleConv("mean", "self_loop")(hidden, edges)[data.nodes])


def _projected(layer: Any, features: Tensor, columns: Tensor | None) -> Tensor:
    if columns is None:
        return F.linear(features, layer.lin.weight)
    return (features.unsqueeze(1) @ _rows(layer.lin.weight.T, columns)).squeeze(1)


def _attended(layer: Any, messages: Tensor, hop: Hop) -> Tensor:
    """What a `GATConv` makes of its projected inputs. Its own forward cannot run under `vmap`."""
    sent, own = (
        _rows(messages, at).unflatten(1, (layer.heads, -1)) for at in (hop.sources, hop.own)
    )
    scores = (sent * layer.att_src).sum(2) + _rows((own * layer.att_dst).sum(2), hop.targets)
    scores = F.leaky_relu(scores, layer.negative_slope)
    highest = scores.new_zeros(own.shape[:2]).scatter_reduce(
        0, hop.targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
    )
    weights = (scores - _rows(highest, hop.targets)).exp()
    weights = weights / _rows(_summed(weights, hop), hop.targets)
    weights = F.dropout(weights, layer.dropout, layer.training)
    heads = _summed((sent * weights.unsqueeze(2)).flatten(1), hop)[:-1]
    return (heads if layer.concat else heads.unflatten(1, (layer.heads, -1)).mean(1)) + layer.bias


def _averaged(hidden: Tensor, hop: Hop) -> Tensor:
    sent = _rows(hidden, hop.sources)
    return _summed(sent, hop)[:-1] / _summed(torch.ones_like(sent[:, :1]), hop)[:-1]


def _summed(by_edge: Tensor, hop: Hop) -> Tensor:
    totals = by_edge.new_zeros(len(hop.own), by_edge.shape[1])
    return totals.scatter_add(0, hop.targets[:, None].expand_as(by_edge), by_edge)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]`, in the form that stays one fast lookup under `vmap`."""
    return F.embedding(index, table)
