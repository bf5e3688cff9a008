"""Check PyG's `Data` objects, and part them from their targets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from ....core.errors import InputError


def checked_graphs(given: Sequence[Any]) -> tuple[list[Data], Tensor]:
    """Copies that hold tensors alone and no `y`, and the targets in double precision."""
    graphs: list[Data] = []
    targets: list[Tensor] = []
    for number, item in enumerate(given):
        try:
            graphs.append(_graph(item))
            targets.append(_target(item))
            own, first = _layout(graphs[-1], targets[-1]), _layout(graphs[0], targets[0])
            if own != first:
                raise InputError(f"has {own}, but graph 0 has {first}. Make them alike.")
        except InputError as error:
            raise InputError(f"dataset: graph {number} {error}") from None
    return graphs, torch.stack(targets).squeeze(1)


def _graph(item: Any) -> Data:
    if not isinstance(item, Data):
        raise InputError(f"is a {type(item).__name__}, not PyG's Data.")
    tensors = {k: v.detach().cpu() for k, v in item.items() if isinstance(v, Tensor) and k != "y"}
    if lost := [k for k in ("x", "edge_index", "edge_attr") if k in item and k not in tensors]:
        raise InputError(f"has a {type(item[lost[0]]).__name__} as {lost[0]}. Make it a tensor.")
    count, edges = item.num_nodes, tensors.get("edge_index")
    if not count:
        raise InputError("has no nodes.")
    if edges is None or edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
        raise InputError("needs an edge_index of whole numbers, in the shape (2, edges).")
    if ((edges < 0) | (edges >= count)).any():
        raise InputError(f"has {count} nodes, and an edge outside 0 to {count - 1}.")
    tensors["edge_index"] = edges = edges.long()
    if "x" not in tensors:  # Attention averages, so it cannot count neighbours by itself.
        degrees = edges[1].bincount(minlength=count)
        tensors["x"] = torch.stack([torch.ones(count), degrees.log1p()], 1)
    for key, rows, noun in (("x", count, "nodes"), ("edge_attr", edges.shape[1], "edges")):
        if key in tensors:
            tensors[key] = _rows(tensors[key], key, rows, noun)
    return Data(**tensors)


def _rows(values: Tensor, key: str, count: int, noun: str) -> Tensor:
    values = values.to_dense().float()
    values = values[:, None] if values.dim() == 1 else values
    if values.dim() != 2 or len(values) != count or not values.shape[1]:
        raise InputError(f"has {count} {noun}, and {key} in the shape {tuple(values.shape)}.")
    if not values.isfinite().all():
        raise InputError(f"has a NaN or an infinity in {key}. Fill it in.")
    return values


def _target(item: Data) -> Tensor:
    try:
        target = torch.as_tensor(item.y, dtype=torch.float64).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"needs its target in y, as numbers, and has {item.y!r}.") from None
    if not target.numel() or not target.float().isfinite().all():
        raise InputError("has a missing or infinite target. Leave it out.")
    return target.flatten()


def _layout(graph: Data, target: Tensor) -> str:
    """What must be equal in graphs that share a batch."""
    widths = {"x": graph.num_features, "edge_attr": graph.num_edge_features, "y": len(target)}
    keys = sorted([*graph.keys(), "y"])
    return ", ".join(f"{key} of width {widths[key]}" if key in widths else key for key in keys)
