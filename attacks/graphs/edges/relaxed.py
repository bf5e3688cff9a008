"""Fit edges and labels as numbers between 0 and 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...effort import Effort
from ..dense.hidden import HiddenSpan
from ..dense.model import Guess
from .mismatch import SOLVED, Mismatch
from .neighbourhoods import Settled


@dataclass(frozen=True, eq=False)
class Freedom:
    """What of the features is fitted along with the edges.

    Attributes:
        values: The unknowns, which a fit changes in place.
        mixing: Turns them into the matrix that multiplies the features.
        rate: Adam's, for them.
        amounts: They lie in [0, 1], and most are 0.
    """

    values: Tensor
    mixing: Callable[[Tensor], Tensor]
    rate: float = 0.1
    amounts: bool = False


_RATE = 0.1
_MASK_RATE = 0.3
_SOFTNESS = 0.5
_MASK_PRIOR = 0.012
_EDGE_PRIOR = 0.1
_AMOUNT_PRIOR = 0.02
_LONELINESS_PRIOR = 3.0
_SPAN_WEIGHT = 0.3


def random_guess(like: Tensor, classes: int, generator: torch.Generator) -> Guess:
    """Faint edges everywhere and no preferred class, for as many nodes as `like` has rows."""
    count = len(like)
    faint = torch.rand(count, count, generator=generator).to(like) * min(0.2, 8 / count)
    return Guess(symmetric(faint), like.new_full((count, classes), 1 / classes))


def loosened(guess: Guess, nodes: list[int], generator: torch.Generator) -> Guess:
    """`guess` with all that it says of `nodes` forgotten."""
    fresh = random_guess(guess.targets, guess.targets.shape[1], generator)
    chosen = torch.zeros_like(guess.targets[:, :1], dtype=torch.bool)
    chosen[nodes] = True
    adjacency = fresh.adjacency.where(chosen | chosen.T, guess.adjacency)
    return Guess(adjacency, fresh.targets.where(chosen, guess.targets), guess.masks, guess.mixing)


@torch.enable_grad()
def fit(
    mismatch: Mismatch,
    start: Guess,
    steps: int,
    effort: Effort,
    freedom: Freedom | None = None,
    fixed: Settled | None = None,
    directed: bool = False,
) -> tuple[Guess, float]:
    """Projected Adam on the logarithm of the mismatch. Returns the last guess and its mismatch.

    Args:
        mismatch: What to minimise.
        start: The first guess.
        steps: The most to take.
        effort: Pays for them, and learns of an interruption.
        freedom: What of the features is fitted too.
        fixed: The edges and masks that are known.
        directed: Fit the two directions of an edge apart.
    """
    cost = mismatch.model.cost(start)
    steps = effort.affordable(steps, cost)
    count, dropouts = len(start.adjacency), mismatch.model.dropouts
    edges, targets = (t.contiguous().clone() for t in (start.adjacency, start.targets))
    # Attention dropout is unknown, so its factors are fitted too, with a pull towards their mean.
    masks = {
        name: start.masks.get(name, edges.new_ones(heads, count, count)).clone()
        for name, (heads, _) in dropouts.items()
    }
    variables = [edges, targets, *masks.values()]
    # The more faint edges a node has, the more one step adds to its degree.
    rates = [_RATE * max(0.5, min(1, 25 / count))] * 2 + [_MASK_RATE] * len(masks)
    if freedom:
        variables.append(freedom.values)
        rates.append(freedom.rate)
    optimizer = torch.optim.Adam(
        [{"params": [v.requires_grad_()]} for v in variables], betas=(0.9, 0.99), fused=True
    )

    def current() -> Guess:
        mixing = freedom.mixing(freedom.values) if freedom else None
        adjacency = edges - edges.diagonal().diag() if directed else symmetric(edges)
        return Guess(adjacency, targets, masks, mixing)

    @torch.no_grad()
    def restore() -> None:
        if fixed:
            edges.copy_(fixed.adjacency.where(fixed.pairs, edges))
            for name, mask in fixed.masks.items():
                masks[name].copy_(mask.where(fixed.nodes[:, None], masks[name]))

    def descend(step: int) -> None:
        guess = current()
        mismatch.model.softness = _SOFTNESS * (1 - step / steps) * mismatch.model.kinked
        loss = (mismatch(guess) + 1e-12).log()
        mismatch.model.softness = 0.0
        # Rows that are still being mended lie outside the span whatever the edges.
        if (span := mismatch.model.span) and span.sharp and not (freedom and freedom.amounts):
            # Without dropout the mismatch alone is exact, so it has the last word.
            fading = 1 if masks else min(1, 2 * (1 - step / steps))
            loss = loss + _SPAN_WEIGHT * fading * _strays(span, mismatch.model.hidden)
        if masks:
            # Free masks can mimic edges by inflating a faint one, which then rounds to none.
            loss = loss + _LONELINESS_PRIOR * (1 - guess.adjacency.sum(1)).relu().square().mean()
        for mask in masks.values():
            loss = loss + _MASK_PRIOR * (mask - 1).square().sum() / count
        if freedom and freedom.amounts:
            loss = loss + _AMOUNT_PRIOR * freedom.values.sum()
        if masks or (freedom and not freedom.amounts):
            loss = loss + _EDGE_PRIOR * guess.adjacency.sum() / count
        grads = torch.autograd.grad(loss, variables, materialize_grads=True)
        for group, rate, grad in zip(optimizer.param_groups, rates, grads, strict=True):
            group["params"][0].grad = grad.nan_to_num(0, 0, 0).contiguous()
            group["lr"] = rate * min(1, 3 * (1 - step / steps))
        optimizer.step()
        with torch.no_grad():
            edges.clamp_(0, 1)
            targets.copy_(within_simplex(targets))
            if freedom and freedom.amounts:
                freedom.values.clamp_(0, 1)
            for name, (_, rate) in dropouts.items():
                masks[name].clamp_(0, 1 / (1 - rate))
        restore()

    restore()
    try:
        for step in range(steps):
            if step % 10 == 0 and not masks and not freedom:
                with torch.no_grad():
                    hard = current().rounded()
                    if (value := float(mismatch(hard))) < SOLVED:
                        return hard, value
            descend(step)
            if effort.spend(cost):
                break
    except KeyboardInterrupt:
        effort.interrupted, mismatch.model.softness = True, 0.0
    for variable in variables:
        variable.requires_grad_(False)
    with torch.no_grad():
        return current(), float(mismatch(current()).nan_to_num(torch.inf))


def _strays(span: HiddenSpan, rows: Tensor) -> Tensor:
    """A logarithm for each node, since those far from every label are rightly outside the span."""
    sizes = rows.square().sum(1)
    outside = span.outside(rows) / (sizes + 0.1 * sizes.mean() + 1e-30)
    return (outside + 0.3 * outside.detach().mean() + 1e-12).log().mean()


def symmetric(matrix: Tensor) -> Tensor:
    return (matrix + matrix.T) / 2 - matrix.diagonal().diag()


def within_simplex(rows: Tensor) -> Tensor:
    """The nearest rows that are non-negative and sum to at most 1."""
    excess = rows.sort(1, descending=True).values.cumsum(1) - 1
    shift = (excess / torch.arange(1, rows.shape[1] + 1).to(rows)).amax(1, keepdim=True)
    return (rows - shift.clamp(min=0)).clamp(min=0)
