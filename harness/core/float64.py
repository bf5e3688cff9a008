"""Float64 for a device that has none, such as Apple's MPS: that part runs on the CPU."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
# These ask about the very tensors that they are given, so a copy will not do.
_BY_IDENTITY = frozenset(
    {"grad", "backward", "__get__", "__set__", "__deepcopy__", "_has_compatible_shallow_copy_type"}
)
# These write to their first argument or give a view of it, so it stays where it is.
_LED_BY_FIRST = frozenset(
    {"__getitem__", "__setitem__", "view_as", "expand_as"}
    | {
        f"__i{name}__"
        for name in ("add", "sub", "mul", "div", "truediv", "pow", "or", "and", "xor")
    }
)


def float64_on_cpu(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, code may use float64 on `device` whether or not that has it.

    Where it has, this does nothing. Elsewhere an operation that takes or makes float64 runs on the
    CPU, and its result stays there until it meets a tensor of the device. Autograd follows.
    """
    return nullcontext() if has_float64(device) else _Float64OnCpu(device)


@functools.cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


class _Float64OnCpu(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _BY_IDENTITY:
            return func(*args, **kwargs)
        if name == "double":
            return func(self._moved(args[0], _CPU), **kwargs)
        if name in ("to", "type_as"):
            return self._converted(func, args, kwargs)
        given = list(_leaves([*args, *kwargs.values()]))
        tensors = [value for value in given if isinstance(value, Tensor)]
        is_wide = any(getattr(value, "dtype", value) is torch.float64 for value in given)
        # Solvers use float64 of their own, and MPS lacks most of them anyway.
        needs_cpu = is_wide or (name.startswith("linalg_") and not name.endswith("norm"))
        if not needs_cpu and len({tensor.device for tensor in tensors}) < 2:
            return func(*args, **kwargs)
        place = _CPU if needs_cpu else self._device
        if isinstance(kwargs.get("out"), Tensor):
            place = kwargs["out"].device
        elif name in _LED_BY_FIRST or (name.endswith("_") and not name.endswith("__")):
            place = tensors[0].device
        if is_wide and self._is_here(kwargs.get("device")) and _makes_float64(kwargs, tensors):
            kwargs = kwargs | {"device": _CPU}
        moved = {key: self._moved(value, place) for key, value in kwargs.items()}
        return func(*self._moved(args, place), **moved)

    def _converted(
        self, func: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        """The cast and the move are two steps, since MPS gets them wrong as one."""
        tensor, dtype, device = args[0], args[0].dtype, args[0].device
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor):
                dtype, device = value.dtype, value.device
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, torch.device | str):
                device = torch.device(value)
        is_wide = torch.float64 in (tensor.dtype, dtype)
        if not is_wide or not (self._is_here(tensor.device) or self._is_here(device)):
            return func(*args, **kwargs)
        cast = tensor.cpu().to(dtype, copy=kwargs.get("copy", False))
        return cast if dtype is torch.float64 else cast.to(device)

    def _is_here(self, device: Any) -> bool:
        return device is not None and torch.device(device).type == self._device.type

    def _moved(self, value: Any, place: torch.device) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._moved(item, place) for item in value)
        if not isinstance(value, Tensor) or value.is_meta or place.type == "meta":
            return value
        narrow = value.float() if value.dtype is torch.float64 and self._is_here(place) else value
        return narrow.to(place)


def _makes_float64(kwargs: dict[str, Any], tensors: list[Tensor]) -> bool:
    return (kwargs.get("dtype") or tensors[0].dtype) is torch.float64


def _leaves(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, list | tuple) else (value,)
