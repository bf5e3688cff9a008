"""PyG's layers on a dense adjacency. They equal the originals where it holds only 0 and 1."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.core.errors import InputError
from meta.internals import children_of, parameters_of


class UnsupportedModelError(InputError):
    """The model has no dense form, so its edges cannot be recovered."""


@dataclass
class Wiring:
    """What the dense layers of one model share during a call.

    Attributes:
        adjacency: Targets by sources, in [0, 1], with a zero diagonal.
        masks: Attention dropout's factors, heads by targets by sources, by the layer's name.
        mixing: Multiplies the features from the left.
    """

    adjacency: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    masks: dict[str, Tensor] = field(default_factory=dict)
    mixing: Tensor | None = None


class DenseLayer(nn.Module):
    """Takes over a PyG layer's weights, under their names, and its settings."""

    def __init__(self, layer: Any, name: str, wiring: Wiring) -> None:
        super().__init__()
        parameters_of(self).update(parameters_of(layer))
        children_of(self).update(children_of(layer))
        self.layer: Any
        vars(self)["layer"] = layer  # Not a submodule, which would name each weight twice.
        self.name, self.wiring = name, wiring

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(vars(self).get("layer"), name)

    def forward(self, x: Tensor, edge_index: Any = None, *extra: Any, **options: Any) -> Tensor:
        if not isinstance(x, Tensor) or any(v is not None for v in (*extra, *options.values())):
            raise UnsupportedModelError(
                f"Edges cannot be recovered: the layer {self.name!r} is given more than node "
                "features and edge_index."
            )
        return self.convolve(x, self.wiring.adjacency)

    def convolve(self, x: Tensor, adjacency: Tensor) -> Tensor:
        raise NotImplementedError

    def _looped(self, adjacency: Tensor) -> Tensor:
        if not self.layer.add_self_loops:
            return adjacency
        return adjacency + torch.eye(len(adjacency), dtype=adjacency.dtype, device=adjacency.device)

    def _biased(self, out: Tensor) -> Tensor:
        return out if self.bias is None else out + self.bias


class _Attention(DenseLayer):
    def _by_head(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.layer.heads, -1).transpose(0, 1)

    def _attend(self, x: Tensor, scores: Tensor, values: Tensor, adjacency: Tensor) -> Tensor:
        adjacency = self._looped(adjacency)
        # An absent edge keeps a finite weight, since the derivative by it is what adds edges.
        top = (scores.detach() - 1e4 * (adjacency <= 0)).amax(-1, keepdim=True)
        weights = (scores - top).clamp(max=10).exp() * adjacency
        total = weights.sum(-1, keepdim=True)
        if not self.layer.add_self_loops:
            total = total + (total <= 0)
        if self.name in self.wiring.masks:
            weights = weights * self.wiring.masks[self.name]
        out = torch.bmm(weights, values) / total
        out = out.transpose(0, 1).flatten(1) if self.layer.concat else out.mean(0)
        return self._biased(out if self.res is None else out + self.res(x))


class DenseGAT(_Attention):
    def convolve(self, x: Tensor, adjacency: Tensor) -> Tensor:
        if self.lin is not None:
            sources = targets = self._by_head(self.lin(x))
        else:
            sources, targets = self._by_head(self.lin_src(x)), self._by_head(self.lin_dst(x))
        sent = (sources * self.att_src.transpose(0, 1)).sum(-1)
        received = (targets * self.att_dst.transpose(0, 1)).sum(-1, keepdim=True)
        scores = F.leaky_relu(received + sent[:, None], self.layer.negative_slope)
        return self._attend(x, scores, sources, adjacency)


class DenseGATv2(_Attention):
    def convolve(self, x: Tensor, adjacency: Tensor) -> Tensor:
        sources = self._by_head(self.lin_l(x))
        targets = sources if self.layer.share_weights else self._by_head(self.lin_r(x))
        pairs = F.leaky_relu(targets[:, :, None] + sources[:, None], self.layer.negative_slope)
        scores = torch.bmm(pairs.flatten(1, 2), self.att.permute(1, 2, 0)).view(pairs.shape[:3])
        return self._attend(x, scores, sources, adjacency)


class DenseGCN(DenseLayer):
    def convolve(self, x: Tensor, adjacency: Tensor) -> Tensor:
        # `improved` is left out as PyG leaves it out: it acts only on given edge weights.
        if self.layer.normalize:
            adjacency = self._looped(adjacency)
            scale = adjacency.sum(1).clamp(min=1).rsqrt()
            adjacency = scale[:, None] * adjacency * scale
        return self._biased(adjacency @ self.lin(x))


class DenseSAGE(DenseLayer):
    def convolve(self, x: Tensor, adjacency: Tensor) -> Tensor:
        sent = self.lin(x).relu() if self.layer.project else x
        if self.layer.aggr == "mean":
            adjacency = adjacency / adjacency.sum(1, keepdim=True).clamp(min=1)
        # Mapping before averaging keeps the map's input free of the adjacency.
        mapped, bias = self.lin_l(sent), self.lin_l.bias
        out = adjacency @ mapped if bias is None else adjacency @ (mapped - bias) + bias
        if self.layer.root_weight:
            out = out + self.lin_r(x)
        return F.normalize(out, dim=-1) if self.layer.normalize else out


def swap_layers(model: nn.Module, wiring: Wiring) -> None:
    """Replace every message-passing layer inside `model` by its dense form."""
    from torch_geometric import nn as pyg

    forms = {
        pyg.GATConv: (DenseGAT, ("add", "sum")),
        pyg.GATv2Conv: (DenseGATv2, ("add", "sum")),
        pyg.GCNConv: (DenseGCN, ("add", "sum")),
        pyg.SAGEConv: (DenseSAGE, ("mean", "add", "sum")),
    }
    modules = model.named_modules(remove_duplicate=False)
    layers = [(name, m) for name, m in modules if isinstance(m, pyg.MessagePassing)]
    if not layers or not layers[0][0]:
        raise UnsupportedModelError(
            "Edges cannot be recovered: the model holds no message-passing layer as a submodule."
        )
    for name, layer in layers:
        if type(layer) not in forms:
            raise UnsupportedModelError(
                f"Edges cannot be recovered through {name!r}, a {type(layer).__name__}. The "
                "supported layers are GATConv, GATv2Conv, GCNConv and SAGEConv."
            )
        form, aggregations = forms[type(layer)]
        if layer.aggr not in aggregations:
            raise UnsupportedModelError(
                f"Edges cannot be recovered through {name!r}, whose aggregation is "
                f"{layer.aggr!r}. Supported for this layer: {', '.join(aggregations)}."
            )
        model.set_submodule(name, form(layer, name, wiring))
