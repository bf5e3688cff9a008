"""The order in which edges, labels and mended features are tried."""

from dataclasses import replace

import torch
from torch import Tensor

from ..dense.model import Guess, one_hot
from ..nodes.features import is_binary, scalings
from .attempts import NEAR, SHORT_STEPS, STEPS, Attempts, scaled
from .mending import Exchanges
from .missing import add_likely_nodes, add_nodes, uncounted
from .neighbourhoods import settle
from .relaxed import Freedom, fit, loosened
from .sizes import rough_factor

_PATIENCE = 2


def from_sparse(tries: Attempts, rows: Tensor, complete: bool) -> None:
    """For rows that are known up to a factor each."""
    tries.exact &= complete
    # Rows that are not 0s and 1s may have sizes that follow no convention.
    weighted = 2 * sum(map(is_binary, rows)) < len(rows)
    _try_conventions(tries, rows, weighted)
    if tries.exact and not weighted and uncounted(tries):
        add_nodes(tries, 0)
    stale = turn = 0
    while not tries.finished() and (tries.exact or stale < _PATIENCE):
        before = tries.best
        if weighted:
            _fit_sizes(tries, afresh=turn > 0)
        if tries.exact:
            _exchange_words(tries, slight=turn % 3 != 1)
        if tries.best.rows is before.rows:
            _retry(tries, turn)
        else:
            _from_neighbourhoods(tries, tries.best.rows, tries.best.scaling)
        if tries.exact and tries.best.value > 0.5 * before.value:
            add_likely_nodes(tries)
            add_nodes(tries, turn)
        if tries.exact and turn % 4 == 0:
            tries.run_directed()
        stale = 0 if tries.best.value < 0.9 * before.value else stale + 1
        turn += 1
    if tries.verified:
        tries.prune()


def from_span(tries: Attempts, rows: Tensor) -> None:
    """For features that are some unknown mix of `rows`."""
    tries.exact = False
    while not tries.finished():
        tries.run(rows, "mixed", steps=6 * STEPS)


def _try_conventions(tries: Attempts, rows: Tensor, weighted: bool) -> None:
    names = list(scalings(rows))
    for name in names:
        _from_neighbourhoods(tries, rows, name)
    if tries.kept is None:
        tries.run(rows, names[0])
    if tries.exact and not weighted:
        add_likely_nodes(tries)
        rows = tries.best.rows
    first = tries.best.scaling
    for name in names:
        if name != first:
            tries.run(rows, name, tries.best.soft, SHORT_STEPS, margin=0.8)
    if tries.best.scaling != first:
        _from_neighbourhoods(tries, rows, tries.best.scaling)
    if tries.best.scaling != first or tries.best.value > NEAR:
        tries.run(rows, tries.best.scaling)


def _from_neighbourhoods(tries: Attempts, rows: Tensor, scaling: str) -> None:
    """Fit the labels, and only those edges that the span of the hidden rows leaves open."""
    if tries.dropout or tries.finished():
        return
    features = tries.best.features if scaling == "fitted" else scaled(rows, scaling)
    settled = settle(tries.observation, tries.evidence, features, tries.effort)
    if 4 * settled.nodes.sum() > len(rows):
        tries.run(rows, scaling, settled.within(tries.fresh(rows)), fixed=settled.pairs)


def _fit_sizes(tries: Attempts, afresh: bool) -> None:
    best = tries.best
    margin = 1.0 if best.scaling == "fitted" else 0.5
    start = tries.fresh(best.rows) if afresh else best.soft
    if best.scaling != "fitted" and best.value > 1:
        # No convention came near, so the rows may be far larger or smaller than all of them.
        start, sizes = tries.fresh(best.rows), best.features.amax(1)
        count, classes = start.targets.shape
        labels = one_hot(torch.randint(classes, (count,), generator=tries.generator), classes)
        factor = rough_factor(
            best.mismatch, tries.evidence, replace(start, targets=labels.to(sizes))
        )
        start = replace(start, mixing=(factor * sizes.where(sizes > 0, 1)).diag())
    tries.run(best.rows, "fitted", start, 2 * STEPS, margin)
    if tries.best.scaling == "fitted":
        _from_neighbourhoods(tries, best.rows, "fitted")


def _retry(tries: Attempts, turn: int) -> None:
    """Start afresh, or in every other turn forget the worst nodes of the best fit."""
    best, fixed = tries.best, None
    if tries.finished():
        return
    start: Guess
    if turn % 2:
        nodes = best.worst()[: 3 + turn // 2 % 4 * 2]
        start = loosened(best.soft, nodes, tries.generator)
        # With a trained model, a fit that is free everywhere tends to lose what it had right.
        fixed = start.adjacency == best.soft.adjacency if tries.exact and turn % 4 == 1 else None
    else:
        blunt = tries.mismatch(best.features, blunt=5)
        start, _ = fit(blunt, tries.fresh(best.rows), STEPS, tries.effort)
    tries.run(best.rows, best.scaling, start, fixed=fixed)


def _exchange_words(tries: Attempts, slight: bool) -> None:
    """Let a fresh fit choose among the rows of 0s and 1s that have the same span."""
    best = tries.best
    if tries.finished() or not is_binary(best.rows):
        return
    exchanges = Exchanges(best.rows, best.mismatch.features, slight)
    if not len(exchanges):
        return
    amounts = best.rows.new_zeros(len(exchanges))
    freedom = Freedom(amounts, exchanges.mixing, amounts=True)
    soft, _ = fit(best.mismatch, tries.fresh(best.rows), STEPS, tries.effort, freedom)
    if not (rows := exchanges.made(amounts)).equal(best.rows):
        tries.run(rows, best.scaling, replace(soft, mixing=None), SHORT_STEPS, margin=0.8)
