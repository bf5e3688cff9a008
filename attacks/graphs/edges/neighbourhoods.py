"""Edges without labels, from the span of the hidden rows.

A node's hidden row depends on its own neighbours alone, so each set of them can be tested by
itself. Settling the nodes with few neighbours leaves few unknown ones to the rest, hubs included.
Under attention dropout each head kept a part of the set, and the test finds out which.
"""

import math
from dataclasses import dataclass, field
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from meta import Params

from ...effort import Effort
from ..dense.model import DenseModel

_MOST_SETS = 3000
_MOST_CHOICES = 5e6
"""For one node: its sets, times the masks of the heads that must be guessed before any check."""


@dataclass(frozen=True, eq=False)
class Settled:
    """The neighbours of `nodes` are those in `adjacency`, and their rows of `masks` are known."""

    adjacency: Tensor
    nodes: Tensor
    masks: Params = field(default_factory=dict)
    uncounted: bool = False

    @property
    def pairs(self) -> Tensor:
        return self.nodes[:, None] | self.nodes

    def with_copy_of(self, node: int) -> "Settled":
        """The copy may take over edges, so the node and its neighbours are open again."""
        nodes = pad(self.nodes & (self.adjacency[node] == 0), (0, 1))
        nodes[node] = False
        masks = {name: pad(mask, (0, 1, 0, 1), value=1) for name, mask in self.masks.items()}
        return Settled(pad(self.adjacency, (0, 1, 0, 1)) * (nodes[:, None] | nodes), nodes, masks)


@torch.no_grad()
def settle(model: DenseModel, effort: Effort, start: Settled | None = None) -> Settled:
    """The neighbourhoods that the span singles out, besides those of `start`. There may be none."""
    features, span = model.features, model.span
    count, kinds = len(features), features.unique(dim=0, return_inverse=True)[1]
    most = _MOST_CHOICES / (10 if start else 1)
    start = start or Settled(features.new_zeros(count, count), kinds < 0)
    if span is None or not model.has_local_rows():
        return start
    name = next((name for name in model.dropouts if model.units_under(name, slice(None)).any()), "")
    heads, rate = model.dropouts.get(name, (1, 0.0))
    if name and not _has_heads_side_by_side(model, name):
        return start
    adjacency, nodes = start.adjacency.clone(), start.nodes.clone()
    masks = start.masks.get(name, features.new_ones(heads, count, count)).clone()
    rows = normalize(model.hidden_rows(adjacency, {name: masks}))
    ways = 2 ** span.unchecked(heads) if name else 1
    untried, waiting = torch.zeros_like(kinds), nodes.clone()
    while not effort.spent():
        free, known = (~nodes).nonzero()[:, 0].tolist(), adjacency.sum(1).long()
        degrees = untried.maximum(known)
        more = (degrees - known).tolist()
        cheap = {
            node: int(degrees[node]) if name else more[node]
            for node in (~waiting).nonzero()[:, 0].tolist()
            if 0 < (size := math.comb(len(free) - 1, more[node])) <= _MOST_SETS
            and size * ways ** int(degrees[node] + 1) <= most
        }
        if not cheap:
            break
        level = min(cheap.values())
        tested = [node for node in cheap if cheap[node] == level]
        picks = [list(combinations(sorted({*free} - {node}), more[node])) for node in tested]
        sets = adjacency.repeat(max(map(len, picks)), 1, 1)
        for node, own in zip(tested, picks, strict=True):
            sets[: len(own), node].scatter_(1, torch.tensor(own).to(kinds), 1)
        # Bit b of a pattern says whether a node's b-th source, itself among them, was kept.
        patterns = torch.arange(2 ** (level + 1) if name else 1).to(kinds)[:, None, None]
        places = ((sets + torch.eye(count).to(sets)).cumsum(2).long() - 1).clamp(0, 30)
        kept = (patterns >> places[:, None] & 1).to(sets) / (1 - rate)
        options = model.all_hidden_rows(sets, name, kept)
        work = sum(map(len, picks)) * ways ** (level + 1)
        effort.spend(3e-3 + 1e-3 * heads**0.5 * len(tested) + 6e-8 * kept.numel() + 6e-9 * work)
        claims = {}
        for node, own in zip(tested, picks, strict=True):
            made, chosen = span.nearest(options[: len(own), :, node].unflatten(2, (heads, -1)))
            made = normalize(made, dim=2)
            misses = span.misses(made).where(~_same(made, rows[nodes]).any(2), torch.inf)
            best, beam = divmod(int(misses.argmin()), misses.shape[1])
            waiting[node], rows[node] = misses[best, beam].isfinite(), made[best, beam]
            untried[node] = degrees[node] + ~waiting[node]
            if (misses < 2 * misses[best, beam]).any(1).sum() == 1:
                claims[node] = sets[best, node], kept[best, chosen[best, beam], node]
        for node, (near, factors) in claims.items():
            # A node can pass with a neighbour's row, and then later edges tell whose it is.
            rivals = _same(rows[node, None], rows)[0] & waiting
            rivals &= nodes | (kinds != kinds[node]) | (adjacency != adjacency[node]).any(1)
            if not rivals.any() and near[nodes].equal(adjacency[node, nodes]):
                nodes[node], masks[:, node] = True, factors
                adjacency[node] = adjacency[:, node] = near
        if len(free) > (~nodes).sum():
            waiting = nodes.clone()
    return Settled(adjacency, nodes, {name: masks} if name else {}, span.rank > count)


def _has_heads_side_by_side(model: DenseModel, layer: str) -> bool:
    """The search for masks goes head by head, so each must have hidden units of its own."""
    first, heads = model.units_under(layer, slice(1)), model.dropouts[layer][0]
    return len(first) % heads == 0 and not first[len(first) // heads :].any()


def _same(rows: Tensor, others: Tensor) -> Tensor:
    return torch.cdist(rows, others, p=math.inf) < 1e-5
