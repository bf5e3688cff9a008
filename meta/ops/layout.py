"""Let stacked tasks use any memory layout, and notice a model that depends on the standard one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..internals import unwrapped, version_of
from ..internals.tensors import counts_writes

_watched: ContextVar[list[tuple[Tensor, int]] | None] = ContextVar("watched", default=None)


@contextmanager
def free_layout() -> Iterator[None]:
    """Let vmapped convolutions return channels-last tensors, on which CPU kernels are fastest.

    A model that reshapes such a tensor may get a copy, where one task alone would get a view. If
    it then writes to either, this raises on exit, and the caller must run it plainly.
    """
    watched: list[tuple[Tensor, int]] = []
    token = _watched.set(watched if counts_writes() else None)
    try:
        yield
    finally:
        _watched.reset(token)
    if any(version_of(tensor) != version for tensor, version in watched):
        raise RuntimeError("The model writes through a view, which needs the standard layout.")


def is_layout_free() -> bool:
    return not torch.compiler.is_compiling() and _watched.get() is not None


def _view(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return input.view(*args, **kwargs)
    except RuntimeError:
        if not is_layout_free():
            raise
    return _view_or_copy(Tensor.contiguous, input).view(*args, **kwargs)


def _view_or_copy(
    stock: Callable[..., Tensor], /, input: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    output = stock(input, *args, **kwargs)
    watched = None if torch.compiler.is_compiling() else _watched.get()
    if watched is not None:
        source, result = unwrapped(input), unwrapped(output)
        if source.untyped_storage() is not result.untyped_storage():
            watched += [(source, version_of(source)), (result, version_of(result))]
    return output


REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {Tensor.view: _view} | {
    stock: partial(_view_or_copy, stock)
    for stock in (
        *(Tensor.contiguous, Tensor.flatten, Tensor.ravel, Tensor.reshape, Tensor.reshape_as),
        *(torch.flatten, torch.ravel, torch.reshape),
    )
}
