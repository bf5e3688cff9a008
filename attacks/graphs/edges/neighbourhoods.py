"""Edges without labels, from the span of the hidden rows.

A node's hidden row depends on its own neighbours alone, so each set of them can be tested by
itself. Settling the nodes with few neighbours leaves few unknown ones to the rest, hubs included.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from harness.observation import Observation

from ..client.evidence import Evidence
from ..dense.model import DenseModel, Guess
from ..effort import Effort

_UNKNOWN_NEIGHBOURS = (2, 3)
_MOST_TESTS = 3000
_CLEAR = 1.8
"""The best set must leave this many times less outside the span than the second best."""
_STRICTNESS = 0.18
"""Or the greatest margin so far to this power, since a precise span makes true sets stand out."""


@dataclass(frozen=True, eq=False)
class Settled:
    """The neighbours of `nodes`, a mask, are those in `adjacency`. Other pairs are open."""

    adjacency: Tensor
    nodes: Tensor

    @property
    def pairs(self) -> Tensor:
        return self.nodes[:, None] | self.nodes

    def within(self, guess: Guess) -> Guess:
        return replace(guess, adjacency=self.adjacency.where(self.pairs, guess.adjacency))


@torch.no_grad()
def settle(
    observation: Observation, evidence: Evidence, features: Tensor, effort: Effort
) -> Settled:
    """The neighbourhoods that the span singles out. None may be, and some may be wrong."""
    adjacency = features.new_zeros(len(features), len(features))
    nodes = torch.zeros_like(adjacency[0], dtype=torch.bool)
    outside = _span_test(DenseModel(observation, replace(evidence, steps=None), features), features)
    bar = _CLEAR
    while outside is not None and (~nodes).sum() > 1:
        for size in _UNKNOWN_NEIGHBOURS:
            if math.comb(int((~nodes).sum()), size) > _MOST_TESTS:
                return Settled(adjacency, nodes)
            sets = _subsets(~nodes, size).to(adjacency)
            misses = torch.cat([outside(adjacency + part[:, None]) for part in sets.split(64)])
            if effort.spend(5e-3 + 1e-7 * len(sets) * adjacency.numel()):
                return Settled(adjacency, nodes)
            least, places = misses.where(sets == 0, torch.inf).topk(2, dim=0, largest=False)
            claims, margins = sets[places[0]], least[1] / least[0].clamp(min=1e-7) * ~nodes
            bar = max(bar, float(margins.max()) ** _STRICTNESS)
            if (sure := _trusted(claims, margins, bar)).any():
                break
        else:
            break
        claims = claims * sure[:, None]
        adjacency, nodes = adjacency + claims.maximum(claims.T), nodes | sure
    return Settled(adjacency, nodes)


def _span_test(model: DenseModel, like: Tensor) -> Callable[[Tensor], Tensor] | None:
    """From a batch of adjacencies to each hidden row's share outside the span, if that tells."""
    span, others = model.span, 1 - torch.eye(len(like)).to(like)
    if span is None or _looks_further(model, others):
        return None

    def outside(adjacencies: Tensor) -> Tensor:
        rows = torch.vmap(model.hidden_rows)(adjacencies * others)
        return (span.outside(rows) / rows.square().sum(-1)).sqrt().nan_to_num(1.0)

    try:
        outside(others[None])
    except RuntimeError:  # The model's own code cannot be batched. The fits still use the span.
        return None
    return outside


@torch.enable_grad()
def _looks_further(model: DenseModel, adjacency: Tensor) -> bool:
    """Whether a node's row depends on others' edges, as under `GCNConv` or batch normalisation."""
    adjacency = adjacency.clone().requires_grad_()
    (grad,) = torch.autograd.grad(model.hidden_rows(adjacency)[0].sin().sum(), adjacency)
    return bool(grad[1:].any())


def _subsets(nodes: Tensor, most: int) -> Tensor:
    """A row of 0s and 1s for each way to pick up to `most` of `nodes`."""
    choices, none = nodes.nonzero()[:, 0].tolist(), len(nodes)
    picks = [
        pick + (none,) * (most - size)
        for size in range(most + 1)
        for pick in combinations(choices, size)
    ]
    return torch.zeros(len(picks), none + 1).scatter_(1, torch.tensor(picks), 1)[:, :none]


def _trusted(claims: Tensor, margins: Tensor, bar: float) -> Tensor:
    """The nodes whose best sets, `claims`, are clear and agree with each other."""
    clear = margins > max(bar, float(margins.max()) ** 0.5)
    # A node can pass with a neighbour's hidden row, and then it omits some node that claims it.
    omits = (claims < claims.T) & clear[:, None] & (margins > bar)
    for sure in (clear & ~omits.any(1) & ~omits.any(0), clear & ~omits.any(1)):
        if sure.any():
            return sure
    return clear & (torch.arange(len(clear), device=clear.device) == margins.argmax())
