"""The order in which edges, labels and mended features are tried."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from ..dense.model import one_hot
from ..nodes.features import is_binary, scalings
from .attempts import NEAR, SHORT_STEPS, STEPS, Attempts, scaled
from .mending import Exchanges
from .missing import add_likely_nodes, add_nodes, uncounted
from .neighbourhoods import Settled
from .posterior import likeliest
from .relaxed import Freedom, fit, loosened
from .sizes import rough_factor

_PATIENCE = 2
_MEDIUM_STEPS = 60
_SUSPECTS = 3
_MASKS_FOUND = 5e-4


def from_sparse(tries: Attempts, rows: Tensor, complete: bool) -> None:
    """For rows that are known up to a factor each."""
    tries.exact &= complete
    # Rows that are not 0s and 1s may have sizes that follow no convention.
    weighted = 2 * sum(map(is_binary, rows)) < len(rows)
    for name in scalings(rows):
        settled = _from_neighbourhoods(tries, rows, name)
        if tries.finished() or 2 * settled.nodes.sum() > len(rows):
            break
    else:
        if tries.kept is None:
            tries.run(rows, next(iter(scalings(rows))))
        if weighted or not tries.exact or tries.best.value > 0.5:
            _try_conventions(tries)
    if tries.exact and not weighted and uncounted(tries):
        add_nodes(tries, afresh=False)
    best = tries.best
    if tries.dropout and len(best.rows) == len(settled.nodes) < 2 * settled.nodes.sum():
        if best.value > _MASKS_FOUND:
            start = likeliest(best.mismatch, best.soft, settled, tries.effort)
            tries.run(best.rows, best.scaling, start, _MEDIUM_STEPS, math.inf, settled)
        return
    stale = turn = 0
    while not tries.finished() and (tries.exact or stale < _PATIENCE):
        before = tries.best
        if weighted:
            _fit_sizes(tries, afresh=turn > 0)
        if tries.exact:
            _exchange_words(tries, afresh=turn % 2 == 1 or before.value > 0.1)
            if not weighted:
                add_likely_nodes(tries)
        if (best := tries.best).rows is before.rows:
            # Forget the worst nodes of the best fit, or in every other turn start afresh.
            start = loosened(best.soft, best.worst()[: 3 + turn // 2 % 4 * 2], tries.generator)
            tries.run(best.rows, best.scaling, None if turn % 2 else start)
        else:
            _from_neighbourhoods(tries, best.rows, best.scaling)
        if tries.exact and tries.best.value > 0.5 * before.value:
            add_nodes(tries, afresh=turn % 2 == 1)
            if turn % 4 == 1:
                tries.run_directed()
                _try_conventions(tries)
        stale = 0 if tries.best.value < 0.9 * before.value else stale + 1
        turn += 1
    if tries.verified:
        tries.prune()


def from_span(tries: Attempts, rows: Tensor) -> None:
    """For features that are some unknown mix of `rows`."""
    tries.exact = False
    while not tries.finished():
        tries.run(rows, "mixed", steps=6 * STEPS)


def _try_conventions(tries: Attempts) -> None:
    rows, first = tries.best.rows, tries.best.scaling
    for name in scalings(rows):
        if name != first:
            tries.run(rows, name, tries.best.soft, SHORT_STEPS, margin=0.8)
    if tries.best.scaling != first or tries.best.value > NEAR:
        tries.run(rows, tries.best.scaling)


def _from_neighbourhoods(tries: Attempts, rows: Tensor, scaling: str) -> Settled:
    """Fit the labels, and only those edges that the span of the hidden rows leaves open."""
    settled = tries.settle(tries.best.features if scaling == "fitted" else scaled(rows, scaling))
    first = None
    if not tries.dropout and 2 * settled.nodes.sum() > len(rows):
        tries.run(rows, scaling, fixed=(first := settled))
    while settled.nodes.any() and scaling != "fitted":
        for other, start in _mended(rows, settled, not tries.dropout):
            if not tries.finished() and tries.effort.progress() < 0.4:
                more = tries.settle(scaled(other, scaling), start)
                if more.nodes.sum() > settled.nodes.sum():
                    rows, settled = other, more
                    break
        else:
            break
    if settled is not first and 4 * settled.nodes.sum() > len(rows):
        tries.run(rows, scaling, fixed=settled)
    return settled


def _mended(rows: Tensor, settled: Settled, twins: bool) -> Iterator[tuple[Tensor, Settled]]:
    """Other words for a node that no settled row has seen, or a copy of a node.

    With `twins` a copy can have its original's hidden row, so that the rank does not count it.
    """
    unseen = ~settled.nodes & ~settled.adjacency.any(1)
    exchanges = Exchanges(rows, rows, [*range(len(rows))]).each(unseen & is_binary(rows))
    yield from ((other, settled) for other in islice(exchanges, 10))
    exposed = ~settled.nodes | settled.adjacency[:, ~settled.nodes].any(1)
    for node in settled.nodes.int().argsort(stable=True).tolist():
        if settled.uncounted or (twins and exposed[node]):
            yield torch.cat([rows, rows[node, None]]), settled.with_copy_of(node)
    yield from ((other, settled) for other in exchanges)


def _fit_sizes(tries: Attempts, afresh: bool) -> None:
    best = tries.best
    margin = 1.0 if best.scaling == "fitted" else 0.5
    start = tries.fresh(best.rows) if afresh else best.soft
    if best.scaling != "fitted" and best.value > 1:
        # No convention came near, so the rows may be far larger or smaller than all of them.
        start, sizes = tries.fresh(best.rows), best.features.amax(1)
        count, classes = start.targets.shape
        labels = one_hot(torch.randint(classes, (count,), generator=tries.generator), classes)
        labelled = replace(start, targets=labels.to(sizes))
        factor = rough_factor(best.mismatch, tries.evidence, labelled)
        start = replace(start, mixing=(factor * sizes.where(sizes > 0, 1)).diag())
    tries.run(best.rows, "fitted", start, 2 * STEPS, margin)
    if tries.best.scaling == "fitted":
        _from_neighbourhoods(tries, best.rows, "fitted")


def _exchange_words(tries: Attempts, afresh: bool) -> None:
    """Let a fit choose among the rows of 0s and 1s that have the same span, while that helps."""
    best = tries.best
    if tries.finished() or not is_binary(best.rows):
        return
    worst = best.worst()[:_SUSPECTS]
    if not len(exchanges := Exchanges(best.rows, best.mismatch.features, worst)):
        return
    amounts = best.rows.new_zeros(len(exchanges))
    freedom = Freedom(amounts, exchanges.mixing, rate=0.3, amounts=True)
    start = tries.fresh(best.rows) if afresh else loosened(best.soft, worst, tries.generator)
    soft, _ = fit(best.mismatch, start, STEPS if afresh else _MEDIUM_STEPS, tries.effort, freedom)
    tries.run(exchanges.made(amounts), best.scaling, replace(soft, mixing=None), SHORT_STEPS, 0.8)
    if tries.best is best:
        # A node that is left with a hub's error passes for a second hub, and no fit gets away.
        entry = min(best.mismatch.model.entries.keys() & tries.evidence.gradient.keys())
        tries.run(exchanges.calmest(tries.evidence.gradient[entry]), best.scaling, margin=0.8)
    if tries.best is not best:
        _exchange_words(tries, afresh=False)
