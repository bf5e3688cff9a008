"""Whole graphs as candidates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.modalities.graphs.graph_level.inputs import GraphBatchInput
from meta import Params

from .kind import Kind, kind_of
from .shown import Shown


class WholeGraphs(Kind):
    """The inputs are a list of PyG's `Data`, or one `Batch`."""

    def shown(self, pair: Any, what: str) -> Shown:
        from torch_geometric.data import Batch, Data  # Slow to import, and images never need it.

        graphs = pair[0] if isinstance(pair, tuple | list) and len(pair) == 2 else None
        graphs = graphs.to_data_list() if isinstance(graphs, Batch) else graphs
        if not isinstance(graphs, Sequence) or not all(isinstance(g, Data) for g in graphs):
            raise InputError(f"{what} must be a pair of a list of PyG's Data, and their targets.")
        for graph in graphs:
            self.checked(graph.x, f"The node features of {what}")

        def feed(rows: Tensor) -> Batch:
            return Batch.from_data_list([graphs[at] for at in rows]).to(self._like.device)

        return self._shown(torch.arange(len(graphs)), pair[1], feed, what)

    def pair_of(self, stored: Params) -> tuple[Any, Tensor]:
        from torch_geometric.data import Data

        count, owners, edges = len(stored["labels"]), stored["batch"], stored["edge_index"]
        nodes, links = (of.bincount(minlength=count) for of in (owners, owners[edges[0]]))
        edges = edges - (nodes.cumsum(0) - nodes)[owners[edges[0]]]
        parts = {"x": stored["inputs"].split(nodes.tolist())}
        parts["edge_index"] = edges.split(links.tolist(), 1)
        if "edge_attr" in stored:
            parts["edge_attr"] = stored["edge_attr"].split(links.tolist())
        graphs = [Data(**{name: own[at] for name, own in parts.items()}) for at in range(count)]
        return graphs, stored["labels"]


kind_of.register(GraphBatchInput, lambda _: WholeGraphs)
