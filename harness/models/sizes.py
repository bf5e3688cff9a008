"""Refuse a model that cannot fit in memory, before its weights are allocated."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.memory import check_memory

TRAINING_COPIES = 4
"""Of each weight: itself, its gradient and an optimizer's two moments."""

_ALLOCATORS = frozenset({torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn})


def build_within_memory(
    build: Callable[[], nn.Module], remedy: str, *, rehearse: bool
) -> nn.Module:
    """`build()`, unless its model is too large. `remedy` names the settings that size it.

    Args:
        build: It must seed its own draws.
        remedy: The end of the refusal.
        rehearse: First build it on the meta device, which allocates nothing, to learn its whole
            size. That could break a user's code, so without it `build` runs once, and each tensor
            is checked as it is asked for.
    """

    def check(weight_bytes: int) -> None:
        check_memory(TRAINING_COPIES * weight_bytes, "Training the model", remedy)

    if not rehearse:
        with _CheckedAllocations(lambda size: check_memory(size, "A layer of the model", remedy)):
            return build()
    with torch.device("meta"), _CheckedAllocations(check):
        model = build()
    check(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())))
    return build()


def size_settings(settings: Iterable[tuple[str, Any]]) -> list[str]:
    """Those of a model's settings that are whole numbers, as `model.width (16)`."""
    return [
        f"model.{key} ({', '.join(map(str, numbers))})"
        for key, value in settings
        if (numbers := value if isinstance(value, tuple) else (value,))
        and all(type(number) is int for number in numbers)
    ]


class _CheckedAllocations(TorchFunctionMode):
    """Counts in Python's integers, since torch's overflow on the largest sizes."""

    def __init__(self, check: Callable[[int], None]) -> None:
        super().__init__()
        self._check = check

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.normal_, nn.init.normal_):
            target = args[0] if args else kwargs["tensor"]
            if target.is_meta:  # There it does nothing, but takes seconds to import the compiler.
                return target
        if func in _ALLOCATORS and args:
            sizes: Any = args[0] if isinstance(args[0], Sequence) else args
            if all(isinstance(size, Integral) for size in sizes):
                dtype = kwargs.get("dtype")
                width = dtype.itemsize if isinstance(dtype, torch.dtype) else 4
                self._check(width * math.prod(map(int, sizes)))
        return func(*args, **kwargs)
