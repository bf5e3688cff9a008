"""Terms that a layer adds to the training loss, without changing what the model returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

_COLLECTED: ContextVar[list[Tensor] | None] = ContextVar("penalties", default=None)


def add_penalty(term: Tensor) -> None:
    """In a layer's `forward`: add `term`, a mean over the batch, to the loss of this step.

    It does so in a client's training and in an attacker's replay. Elsewhere it does nothing.
    """
    if (terms := _COLLECTED.get()) is not None:
        terms.append(term)


@contextmanager
def collected_penalties() -> Iterator[list[Tensor]]:
    terms: list[Tensor] = []
    token = _COLLECTED.set(terms)
    try:
        yield terms
    finally:
        _COLLECTED.reset(token)
