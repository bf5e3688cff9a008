"""Nodes that the first layer's rank cannot count: duplicates, and those without a word."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dense.model import Guess
from .attempts import SHORT_STEPS, STEPS, Attempts, Candidate
from .relaxed import Freedom, fit, loosened

_MOST_ADDED = 3


def uncounted(tries: Attempts) -> int:
    """How many more nodes the granted labels or the hidden rows show than the best graph has."""
    best, granted = tries.best, tries.observation.labels
    if granted is not None:
        return max(0, len(granted) - len(best.rows))
    # Hidden rows move from step to step, so several steps span more than the nodes.
    span = None if tries.evidence.steps else best.mismatch.model.span
    return max(0, span.rank - len(best.rows)) if span else 0


def add_likely_nodes(tries: Attempts) -> None:
    """Try the usual cases outright, which costs less than one fit."""
    base, known = tries.best, uncounted(tries)
    for _ in range(_room(tries)):
        best = tries.best
        if tries.finished():
            break
        mismatch = tries.mismatch(pad(best.features, (0, 0, 0, 1)))
        cost = mismatch.model.cost(next(_likely(best.hard))) / 3
        with torch.no_grad():
            guess = min(_likely(best.hard), key=lambda guess: float(mismatch(guess)))
        tries.effort.spend(4 * len(best.rows) * cost)
        assert guess.mixing is not None
        rows = guess.mixing @ pad(best.rows, (0, 0, 0, 1))
        tries.run(rows, best.scaling, replace(guess, mixing=None), SHORT_STEPS, margin=0.7)
        if tries.best is best:
            break
    _demand_proof(tries, base, known)


def _likely(hard: Guess) -> Iterator[Guess]:
    """With one more node: a blank leaf, or a duplicate linked to its like, its edges, or both."""
    count = len(hard.adjacency)
    identity = torch.eye(count + 1).to(hard.adjacency)
    for node, own in enumerate(identity[:count]):
        near = pad(hard.adjacency[node], (0, 1))
        for duplicate, links in ((0, own), (1, own), (1, near), (1, near + own)):
            adjacency, mixing = pad(hard.adjacency, (0, 1, 0, 1)), identity.clone()
            adjacency[count] = adjacency[:, count] = links
            mixing[count] = duplicate * own
            targets = torch.cat([hard.targets, duplicate * hard.targets[node, None]])
            yield Guess(adjacency, targets, mixing=mixing)


def _room(tries: Attempts) -> int:
    return _MOST_ADDED if tries.observation.labels is None else uncounted(tries)


def _demand_proof(tries: Attempts, base: Candidate, known: int) -> None:
    """One more node always fits better, so a slight gain does not keep it. `known` were missing."""
    expected = len(tries.best.rows) == len(base.rows) + known
    enough = base.value / 2 if expected else min(base.value / 5, 0.005)
    if not tries.verified and tries.best.value > enough:
        tries.kept = base


def add_nodes(tries: Attempts, afresh: bool) -> None:
    """Fit with blank nodes at hand, which may gain edges, labels and a known node's words."""
    best, missing = tries.best, uncounted(tries)
    if tries.finished() or not _room(tries):
        return
    count, start = missing or 1 + afresh, best.soft
    known, features = len(best.rows), pad(best.features, (0, 0, 0, count))
    wider = pad(start.adjacency, (0, count, 0, count)), pad(start.targets, (0, 0, 0, count))
    forgotten = [*range(0 if afresh else known, known + count)]
    start = loosened(Guess(*wider), forgotten, tries.generator)

    def mixing(amounts: Tensor) -> Tensor:
        return pad(torch.cat([torch.eye(known).to(amounts), amounts]), (0, count))

    freedom = Freedom(features.new_zeros(count, known), mixing, amounts=True)
    soft, _ = fit(tries.mismatch(features), start, 3 * STEPS // 2, tries.effort, freedom)
    used = (soft.adjacency.amax(1) > 0.3) | (soft.targets.sum(1) > 0.3)
    used[:known] = True
    if used[known:].any():
        most, source = freedom.values.max(1)
        rows = torch.cat([best.rows, best.rows[source] * (most > 0.3)[:, None]])[used]
        tries.run(rows, best.scaling, soft.among(used), margin=0.8)
        _demand_proof(tries, best, missing)
