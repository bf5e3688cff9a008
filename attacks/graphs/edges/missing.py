"""Nodes that the first layer's rank cannot count: duplicates, and those without a word."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..dense.model import Guess
from .attempts import NEAR, SHORT_STEPS, STEPS, Attempts, Candidate
from .neighbourhoods import settle
from .relaxed import Freedom, fit, loosened
from .search import search

_TRIALS = 60
_MOST_ADDED = 3
_SUSPECTS = 9


def uncounted(tries: Attempts) -> int:
    """How many more nodes the granted labels or the hidden rows show than the best graph has."""
    best, granted = tries.best, tries.observation.labels
    if granted is not None:
        return max(0, len(granted) - len(best.rows))
    # Hidden rows move from step to step, so several steps span more than the nodes.
    span = None if tries.evidence.steps else best.mismatch.model.span
    return max(0, span.rank - len(best.rows)) if span else 0


def add_nodes(tries: Attempts, turn: int) -> None:
    """Fit with more nodes, in another way at each turn."""
    base, known, room = tries.best, uncounted(tries), _room(tries)
    if not room or tries.finished():
        return
    if turn % 3 == 1:
        _add_copies(tries, min(room, _MOST_ADDED), turn // 3)
    elif turn % 3 == 2:
        _add_spares(tries, known or 2, None, None)
    else:
        settled = settle(tries.observation, tries.evidence, base.features, tries.effort).nodes
        _add_spares(tries, known or 1, base.soft, settled if turn % 2 == 0 else None)
        smaller = base
        while len(smaller.rows) < len(tries.best.rows) < len(base.rows) + room:
            smaller = tries.best
            _add_spares(tries, 1, smaller.soft, None)
    _demand_proof(tries, base, known)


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
            before = float(best.mismatch(best.hard))
        if tries.effort.spend(4 * len(best.rows) * cost):
            break
        guess, value = search(mismatch, guess, _TRIALS, partial(tries.effort.spend, cost))
        if value < before / 2 and guess.mixing is not None:
            rows = guess.mixing @ pad(best.rows, (0, 0, 0, 1))
            tries.run(rows, best.scaling, replace(guess, mixing=None), SHORT_STEPS)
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
    enough = base.value / 2 if expected else min(base.value / 20, NEAR / 10)
    if not tries.verified and tries.best.value > enough:
        tries.kept = base


def _add_spares(tries: Attempts, count: int, start: Guess | None, settled: Tensor | None) -> None:
    """Fit with blank nodes at hand, which may gain edges, labels and a known node's words."""
    best = tries.best
    if tries.finished():
        return
    known, features = len(best.rows), pad(best.features, (0, 0, 0, count))
    if start is None:
        start = tries.fresh(features)
    else:
        wider = pad(start.adjacency, (0, count, 0, count)), pad(start.targets, (0, 0, 0, count))
        spares = list(range(known, known + count))
        start = loosened(Guess(*wider), spares, tries.generator)
    settled = None if settled is None else pad(settled, (0, count))
    fixed = None if settled is None else settled[:, None] & settled

    def mixing(amounts: Tensor) -> Tensor:
        return pad(torch.cat([torch.eye(known).to(amounts), amounts]), (0, count))

    freedom = Freedom(features.new_zeros(count, known), mixing, amounts=True)
    soft, _ = fit(tries.mismatch(features), start, 3 * STEPS // 2, tries.effort, freedom, fixed)
    used = (soft.adjacency.amax(1) > 0.3) | (soft.targets.sum(1) > 0.3)
    used[:known] = True
    if used[known:].any():
        most, source = freedom.values.max(1)
        rows = torch.cat([best.rows, best.rows[source] * (most > 0.3)[:, None]])[used]
        fixed = None if fixed is None else fixed[used][:, used]
        tries.run(rows, best.scaling, soft.among(used), margin=0.8, fixed=fixed)


def _add_copies(tries: Attempts, most: int, turn: int) -> None:
    """Fit afresh with a copy of a node that fits badly. Later turns try less likely ones."""
    for _ in range(most):
        smaller = tries.best
        rows, worst = smaller.rows, smaller.worst()
        kinds = rows.unique(dim=0, return_inverse=True)[1].tolist()
        repeated = list({kinds[n]: n for n in worst if kinds.count(kinds[n]) > 1}.values())
        suspects = list({kinds[node]: node for node in repeated + worst}.values())[:_SUSPECTS]
        for place in range(3 * turn, 3 * turn + min(3, len(suspects))):
            more = torch.cat([rows, rows[suspects[place % len(suspects)], None]])
            tries.run(more, smaller.scaling, margin=0.6 if tries.best is smaller else 1.0)
        if tries.best is smaller or tries.finished():
            break
        turn = 0
