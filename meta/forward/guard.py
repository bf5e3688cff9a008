"""Watch each operation of a functional call for what would make it silently wrong."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..internals import base_of, transforms_active
from ..internals.autograd import surely_outside_function
from ..internals.tensors import knows_bases
from ..ops import SmoothOps
from ..ops.mode import is_replaced
from .custom_functions import refuse_reentrant_checkpoint, refuse_under_transform
from .stale import Forbidden
from .tensors import memory_of

_READS, _WRITES, _DETACHES, _DESCRIBES, _LOOKS_UP, _RUNS_CUSTOM, _SETS_DATA, _REPLACED = range(8)
_SEQUENCES = frozenset({list, tuple})
_NOT_IN_PLACE = {"inplace": False}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITERS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS.split())}
_DESCRIBERS = {"shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda"}
_DESCRIBERS |= {"size", "dim", "numel", "__len__", "is_floating_point", "new_zeros", "new_ones"}
_READ_AFTER_MAX_NORM = (
    "{!r} is read after an Embedding with max_norm, which in torch rewrites it in place. Drop "
    "max_norm, and bound the rows with torch.nn.utils.parametrize."
)


class Guard(SmoothOps):
    """Raises before an operation reads a forbidden tensor or writes to a weight.

    Args:
        forbidden: The error to give for each tensor, by its id.
        weights: The parameters that the call runs on, by name.
    """

    def __init__(self, forbidden: Forbidden, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.met_custom_function = False
        self._forbidden = forbidden
        self._weights = weights
        self._differentiable = torch.is_grad_enabled()
        self._renormalised: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._differentiable and not surely_outside_function():
            refuse_reentrant_checkpoint()
            self.met_custom_function = True
        effect = _effect_of(func)
        if effect in (_READS, _REPLACED) and (not kwargs or kwargs == _NOT_IN_PLACE):
            # Nearly every operation ends here, so it is spared the calls below.
            for value in args:
                if id(value) in self._forbidden or type(value) in _SEQUENCES:
                    self._check_reads((value,))
            if effect == _REPLACED or transforms_active():
                return SmoothOps.__torch_function__(self, func, types, args, kwargs)
            return func(*args, **kwargs) if kwargs else func(*args)
        if effect == _DESCRIBES:
            return func(*args, **(kwargs or {}))
        if effect == _RUNS_CUSTOM and args and _is_custom_function(args[0]):
            refuse_under_transform(args[0])
            self.met_custom_function = True
        if effect == _LOOKS_UP and kwargs and kwargs.get("max_norm") is not None:
            self._note_max_norm(func, args[1])
        elif self._forbidden:
            self._check_reads(args)
        if kwargs:
            self._check_reads(kwargs.values())
            if "out" in kwargs:
                self._check_write(kwargs["out"])
            if kwargs.get("inplace"):
                effect = _WRITES
        if effect == _WRITES or (effect == _SETS_DATA and args[1] is not args[0]):
            self._check_write(args[0] if args else next(iter(kwargs.values())))
        result = SmoothOps.__torch_function__(self, func, types, args, kwargs)
        if effect == _DETACHES and args and (name := self._weight_behind(args[0])):
            self._owners[_root(result)] = name, result
        return result

    def _check_reads(self, values: Iterable[Any]) -> None:
        for value in values:
            if id(value) in self._forbidden:
                message, name = self._forbidden[id(value)]
                raise RuntimeError(message.format(name))
            if type(value) in _SEQUENCES:
                self._check_reads(value)

    def _check_write(self, target: Any) -> None:
        for tensor in target if isinstance(target, list | tuple) else [target]:
            if name := self._weight_behind(tensor):
                raise RuntimeError(
                    f"The forward pass writes to the parameter {name!r} in place, which would "
                    "change your tensor and hide the change from its derivatives. Compute a new "
                    "tensor instead, such as `weight * mask`, or use torch.nn.utils.parametrize."
                )

    def _note_max_norm(self, func: Callable[..., Any], table: Tensor) -> None:
        """Torch would shorten rows in the table itself, so any other reader would see that."""
        if func is not F.embedding:
            self._check_write(table)
        if id(table) not in self._renormalised:
            self._check_reads([table])
        if name := self._weight_behind(table):
            self._renormalised.add(id(table))
            self._forbidden[id(table)] = _READ_AFTER_MAX_NORM, name

    @functools.cached_property
    def _owners(self) -> dict[Hashable, tuple[str, Tensor]]:
        """The weight behind each tensor that aliases one. Holding the alias keeps its id unique."""
        return {_root(weight): (name, weight) for name, weight in self._weights.items()}

    def _weight_behind(self, value: Any) -> str | None:
        owner = self._owners.get(_root(value)) if isinstance(value, Tensor) else None
        return None if owner is None else owner[0]


def _root(tensor: Tensor) -> Hashable:
    """A key that a tensor shares with its views."""
    return id(base_of(tensor)) if knows_bases() else memory_of(tensor)


def _is_custom_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.autograd.Function)


@functools.lru_cache(maxsize=4096)
def _effect_of(func: Callable[..., Any]) -> int:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(getattr(func, "__self__", None), "__name__", "")
        if name == "__set__":
            return _SETS_DATA if attribute == "data" else _READS
        name = attribute
    if func in (F.embedding, F.embedding_bag):
        return _LOOKS_UP
    if name in _DESCRIBERS:
        return _DESCRIBES
    if name in ("data", "detach"):
        return _DETACHES
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _WRITERS:
        return _WRITES
    if is_replaced(func):
        return _REPLACED
    # torch.func hands a custom Function to an operator object, which is no ordinary function.
    return _READS if inspect.isroutine(func) else _RUNS_CUSTOM
