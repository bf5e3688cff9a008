"""Run a GAT for chosen nodes, on only the part of the graph that reaches them."""

from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor
from torch_geometric.nn import GATConv
from torch_geometric.utils import softmax

from ..gat import GAT
from ..sparse_product import SparsePattern, as_indices
from .arrays import Features

# Few enough for a batch's messages to stay in the processor's cache.
BATCH_EDGES = 16_384


class ReceptiveField:
    """The two hops that lead to `nodes`. Its logits are those of `GAT.forward` on the whole graph.

    Args:
        features: Of every node. Sparse ones stay sparse.
        graph: An `adjacency.incoming` matrix.
        nodes: Whose logits are wanted.
        device: The model's.
        scale: Multiplies the features.
    """

    def __init__(
        self,
        features: Features,
        graph: sparse.csr_array,
        nodes: np.ndarray,
        device: torch.device,
        scale: float = 1.0,
    ) -> None:
        self._near = _Hop(graph, nodes, device)
        is_closed = np.array_equal(self._near.senders, nodes)
        self._far = self._near if is_closed else _Hop(graph, self._near.senders, device)
        if len(self._far.senders) < features.shape[0]:
            features = features[self._far.senders]
        is_dense = isinstance(features, np.ndarray)
        self._values = torch.from_numpy(features if is_dense else features.data).to(device)
        self._pattern = None if is_dense else SparsePattern(features, device)
        self._scale = scale

    def training_bytes(self, model: GAT) -> int:
        """Roughly the most that a step holds: each edge's message, and its gradients."""
        hops = (self._far, model.conv1), (self._near, model.conv2)
        numbers = sum(hop.edges * conv.heads * (conv.out_channels + 2) for hop, conv in hops)
        return 4 * 4 * numbers

    def training_logits(self, model: GAT, generator: torch.Generator) -> Tensor:
        """With gradients, and with dropout drawn from `generator`."""
        return self._logits(model, generator, batch_edges=None)

    @torch.no_grad()
    def logits(self, model: GAT, batch_edges: int = BATCH_EDGES) -> Tensor:
        """Without dropout, a layer at a time, in batches of nodes with all their incoming edges."""
        return self._logits(model, None, batch_edges)

    def _logits(
        self, model: GAT, generator: torch.Generator | None, batch_edges: int | None
    ) -> Tensor:
        states = self._project(model, generator)
        states = F.elu(self._far.attend(model.conv1, states, generator, batch_edges))
        states = model.conv2.lin(_dropout(states, model.feature_dropout, generator))
        return self._near.attend(model.conv2, states, generator, batch_edges)

    def _project(self, model: GAT, generator: torch.Generator | None) -> Tensor:
        # Dropping a zero changes nothing, so sparse features need draws for their entries alone.
        values = _dropout(self._values, model.feature_dropout, generator)
        weight = (model.conv1.lin.weight * self._scale).T
        return values @ weight if self._pattern is None else self._pattern.product(values, weight)


class _Hop:
    """The edges into `receivers`, whose sources are numbered by their place in `senders`."""

    def __init__(
        self, graph: sparse.csr_array, receivers: np.ndarray, device: torch.device
    ) -> None:
        rows = graph[receivers]
        sends = np.zeros(graph.shape[0], dtype=bool)
        sends[rows.indices] = True
        place = sends.cumsum() - 1
        self.senders = np.flatnonzero(sends)
        self.edges = int(rows.nnz)
        self._starts = rows.indptr
        self._degrees = as_indices(np.diff(rows.indptr), device)
        self._sources = as_indices(place[rows.indices], device)
        self._receivers = as_indices(place[receivers], device)

    def attend(
        self,
        conv: GATConv,
        projected: Tensor,
        generator: torch.Generator | None,
        batch_edges: int | None,
    ) -> Tensor:
        """What `conv` gives the receivers, from the senders' states after its linear map."""
        states = projected.view(-1, conv.heads, conv.out_channels)
        # One product gives every head's two scores, with no temporary as large as the states.
        vectors = [torch.block_diag(*att[0]) for att in (conv.att_src, conv.att_dst)]
        as_source, as_target = (projected @ vector.T for vector in vectors)
        as_target = as_target.index_select(0, self._receivers)
        output = projected.new_empty(len(self._receivers), len(conv.bias))
        for first, last in self._batches(batch_edges):
            sources = self._sources[self._starts[first] : self._starts[last]]
            targets = torch.repeat_interleave(self._degrees[first:last], output_size=len(sources))
            scores = as_source.index_select(0, sources)
            scores = scores + as_target[first:last].index_select(0, targets)
            scores = F.leaky_relu(scores, conv.negative_slope)
            weights = softmax(scores, targets, num_nodes=last - first)
            weights = _dropout(weights, conv.dropout, generator)
            messages = states.index_select(0, sources) * weights.unsqueeze(-1)
            heads = states.new_zeros(last - first, *states.shape[1:])
            heads.index_add_(0, targets, messages)
            output[first:last] = (heads.flatten(1) if conv.concat else heads.mean(1)) + conv.bias
        return output

    def _batches(self, batch_edges: int | None) -> list[tuple[int, int]]:
        total = int(self._starts[-1])
        marks = [*range(0, total, batch_edges or total), total]
        return list(pairwise(np.unique(np.searchsorted(self._starts, marks)).tolist()))


def _dropout(values: Tensor, rate: float, generator: torch.Generator | None) -> Tensor:
    if generator is None or not rate:
        return values
    draws = torch.rand(values.shape, generator=generator, dtype=values.dtype, device=values.device)
    return values * draws.ge_(rate).div_(1 - rate)
