"""Choose among the ways to invert a stage, by how well each does on a made-up update."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from torch import Tensor

from .inverses import Blocks, Entrywise, Inverse, Shuffle
from .newton import Newton
from .remainder import UNKNOWN, Kind, Remainder, measure
from .trials import Layout, Map, Run, first_draw, has_derivative, is_affine

_REPRODUCED = 0.02


class Solution(NamedTuple):
    """An inverse, the input that it finds for the message, and what it leaves of the stage."""

    inverse: Inverse | None
    found: Tensor
    left: Remainder


def best_solution(
    run: Run, layout: Layout, sent: Tensor, *, is_drawn: bool, is_intact: bool, is_sum: bool
) -> Solution:
    """With no inverse, unless one leaves less than the stage itself does.

    Args:
        run: The stage.
        layout: Of its input and its output.
        sent: Its output, as far as that is known.
        is_drawn: Whether it is random. The inverse is then that of one draw.
        is_intact: Whether `sent` is the very output, so that a solution must give it back.
        is_sum: Whether it is the mean of several outputs.
    """
    best, function = Solution(None, sent, UNKNOWN), first_draw(run)
    with suppress(Exception):  # A plug-in may raise anything at what it was not written for.
        best = Solution(None, sent, measure(run, layout, layout.probe(sent), is_drawn))
    if best.left.kind <= (Kind.READABLE if is_drawn else Kind.EXACT):
        return best
    for make in _inverses(function, layout, sent, is_sum, best.left.kind is Kind.READABLE):
        with suppress(Exception):
            if (inverse := make()) is None:
                continue
            found = inverse.solve(sent)
            if inverse.sources(sent != 0) is None:
                # Masks and closed ReLUs show as exact zeros, which mixing leaves as rounding.
                found = found * (found.abs() > min(100 * layout.eps, 1e-4) * layout.typical(found))
            probe = layout.probe(found)
            # An answer of all zeros would otherwise pass for a mask.
            out = sent if is_intact and not is_drawn else function(probe)
            again = function(found if out is sent else inverse.solve(out))
            if not (isinstance(inverse, Shuffle) or layout.error(again, out) < _REPRODUCED):
                continue
            left = measure(partial(solved, inverse, run), layout, probe, is_drawn)
            if left.is_better_than(best.left):
                best = Solution(inverse, found, left)
        if best.left.kind <= Kind.READABLE:
            break
    return best


def solved(inverse: Inverse, run: Run, vector: Tensor, draw: int) -> Tensor:
    return inverse.solve(run(vector, draw))


def _inverses(
    function: Map, layout: Layout, sent: Tensor, is_sum: bool, only_cheap: bool
) -> Iterator[Callable[[], Inverse | None]]:
    shuffle, is_solvable = None, False
    with suppress(Exception):
        # The mean of clients' messages is the message of their mean only under an affine map.
        is_solvable = not is_sum or is_affine(function, layout, sent)
        shuffle = Shuffle.of(function, sent)
    if shuffle is not None:
        yield lambda: Entrywise(shuffle, layout) if is_solvable else None
        yield lambda: shuffle
    elif is_solvable and not only_cheap:
        if has_derivative(function, layout, layout.probe(sent)):
            yield lambda: Newton(function, layout)
        yield lambda: Blocks.of(function, layout, sent, shared=True)
        yield lambda: Blocks.of(function, layout, sent, shared=False)
