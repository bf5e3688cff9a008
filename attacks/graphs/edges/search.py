"""Mend a rounded guess by single moves, near the nodes whose residual is largest."""

from collections.abc import Callable, Iterator
from itertools import combinations

import torch
from torch import Tensor

from ..dense.model import Guess
from .mismatch import SOLVED, Mismatch

_SUSPECTS = 5
_FLIPS = 8


@torch.no_grad()
def search(
    mismatch: Mismatch, guess: Guess, trials: int, trial_done: Callable[[], bool]
) -> tuple[Guess, float]:
    """Try up to `trials` moves, and take those that help. `trial_done` can end it by True."""
    value = float(mismatch(guess))
    while value > SOLVED:
        best, least = guess, value
        for candidate in _candidates(mismatch, guess):
            trial = float(mismatch(candidate))
            if trial < least:
                best, least = candidate, trial
            trials -= 1
            if trial_done() or not trials:
                return best, least
            if least < value / 2:
                break
        if least > 0.99 * value:
            break
        guess, value = best, least
    return guess, value


def _candidates(mismatch: Mismatch, guess: Guess) -> Iterator[Guess]:
    adjacency, targets, mixing = guess.adjacency, guess.targets, guess.mixing
    with torch.enable_grad():
        free = adjacency.clone().requires_grad_(), targets.clone().requires_grad_()
        by_edge, by_label = torch.autograd.grad(mismatch(Guess(*free, mixing=mixing)), free)

    # Relabel, to another class or to none.
    current = (by_label * targets).sum(1, keepdim=True)
    options = torch.eye(targets.shape[1] + 1, targets.shape[1]).to(targets)
    relabels = _least(by_label @ options.T - current, _FLIPS)
    for node, option in relabels:
        yield Guess(adjacency, _with_rows(targets, [node], options[option]), mixing=mixing)

    change = (by_edge + by_edge.T) * (1 - 2 * adjacency)
    flips = _least((change * adjacency).triu(1), _FLIPS // 2)
    flips += _least((change * (1 - adjacency)).triu(1), _FLIPS)
    for pair in flips:
        yield Guess(_flipped(adjacency, [pair]), targets, mixing=mixing)

    # Nodes with the same neighbours differ only faintly, so they get each other's label or place.
    suspects = mismatch.by_node(guess).argsort(descending=True)[:_SUSPECTS].tolist()
    relabelled = list(dict.fromkeys(node for node, _ in relabels))[:_SUSPECTS]
    for a, b in dict.fromkeys([*combinations(suspects, 2), *combinations(relabelled, 2)]):
        order = torch.arange(len(targets), device=targets.device)
        order[a], order[b] = b, a
        moved = adjacency[order][:, order]
        if not torch.equal(targets[a], targets[b]):
            yield Guess(adjacency, targets[order], mixing=mixing)
        if not torch.equal(moved, adjacency):
            yield Guess(moved, targets[order], mixing=mixing)

    # Move one end of an edge.
    for removed, added in combinations(flips, 2):
        if adjacency[removed] > adjacency[added] and set(removed) & set(added):
            yield Guess(_flipped(adjacency, [removed, added]), targets, mixing=mixing)


def _least(changes: Tensor, count: int) -> list[tuple[int, int]]:
    """The places of the most negative entries."""
    values, places = changes.flatten().topk(min(count, changes.numel()), largest=False)
    return [divmod(place, changes.shape[1]) for place in places[values < 0].tolist()]


def _flipped(adjacency: Tensor, pairs: list[tuple[int, int]]) -> Tensor:
    flipped = adjacency.clone()
    for a, b in pairs:
        flipped[a, b] = flipped[b, a] = 1 - adjacency[a, b]
    return flipped


def _with_rows(matrix: Tensor, rows: list[int], values: Tensor) -> Tensor:
    changed = matrix.clone()
    changed[rows] = values
    return changed
