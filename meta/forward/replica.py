"""A structural copy: new module objects around chosen tensors, made anew for each call.

The original is only read, which is what makes threads, exceptions and late recomputation safe.
"""

import copy
import functools
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from ..internals.modules import (
    BUFFERS,
    CHILDREN,
    HOOK_TABLES,
    PARAMETERS,
    SPECTRAL_NORM,
    UNCOMPILED_FUNCTION,
)
from .special_modules import ADJUSTED_ATTRIBUTES, ADJUSTED_CLASSES, prepare_copy
from .spectral_norm import SpectralNormHook, SpectralNormParametrization

_ATOMS = frozenset({bool, int, float, str, type(None), torch.Size, torch.dtype, torch.device})
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_REGISTRIES = PARAMETERS, BUFFERS, CHILDREN
_TABLES = frozenset({*_REGISTRIES, *HOOK_TABLES})
_STANDARD_SETTERS = (dict.__setitem__, OrderedDict.__setitem__, deque.__setitem__)


class Replica:
    """Copies `modules`, and points whatever referred to them or their tensors at the copies.

    Args:
        modules: A module and all its submodules.
        tensors: What the copy holds in place of each registered tensor, by the latter's id.
        adopt: Gives what the copy holds in place of any other tensor in an attribute.
    """

    def __init__(
        self,
        modules: Iterable[nn.Module],
        tensors: dict[int, Tensor],
        adopt: Callable[[Tensor], Tensor],
    ) -> None:
        self._copies: dict[int, Any] = dict(tensors)
        self._adopt = adopt
        self.borrowed: list[Tensor] = []
        """Unregistered tensors in closures and helper objects, which both modules share."""
        self._copy_modules(modules)

    def __getitem__(self, module: nn.Module) -> nn.Module:
        return self._copies[id(module)]

    def method(self, method: MethodType) -> Callable[..., Any]:
        """A method of one of the modules, bound to its copy."""
        return self._rebound(method)

    def _copy_modules(self, modules: Iterable[nn.Module]) -> None:
        # Every module and its containers exist before any is filled, as references go any way.
        copies = self._copies
        registries, containers, attributes, adjusted = [], [], [], []
        for module in modules:
            if id(module) in copies:
                continue
            cls = type(module)
            if issubclass(cls, torch.jit.ScriptModule):
                copies[id(module)] = module
                continue
            shell = copies[id(module)] = object.__new__(
                SpectralNormParametrization if cls is SPECTRAL_NORM else cls
            )
            state = module.__dict__.copy()
            object.__setattr__(shell, "__dict__", state)
            if issubclass(cls, ADJUSTED_CLASSES) or not ADJUSTED_ATTRIBUTES.isdisjoint(state):
                adjusted.append(shell)
            for key, value in state.items():
                if key in _TABLES:
                    if not value:  # Most of a typical module's attributes.
                        state[key] = type(value)()
                        continue
                    if key in _REGISTRIES:
                        state[key] = value = value.copy()
                        registries.append(value)
                        continue
                kind = type(value)
                if kind in _ATOMS or (kind is tuple and _ATOMS.issuperset(map(type, value))):
                    continue
                if kind in _PLAIN_CONTAINERS:
                    if id(value) not in copies:
                        copies[id(value)] = value.copy()
                        if kind is not list or not _ATOMS.issuperset(map(type, value)):
                            containers.append(copies[id(value)])
                    state[key] = copies[id(value)]
                elif isinstance(value, Tensor):
                    state[key] = self._owned(value)
                else:
                    attributes.append((state, key, value))
        for registry in registries:
            for name, member in registry.items():
                known = copies.get(id(member))
                registry[name] = self._owned(member) if known is None else known
        for container in containers:
            self._fill(container)
        for state, key, value in attributes:
            state[key] = self._owned(value)
        for shell in adjusted:
            prepare_copy(shell)

    def _fill(self, container: Any) -> None:
        if isinstance(container, dict):
            items = list(container.items())
            container.clear()
            for key, value in items:
                container[self._copies.get(id(key), key)] = self._owned(value)
        else:
            items = [self._owned(item) for item in container]
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(items)

    def _owned(self, value: Any) -> Any:
        """The copy's version of part of a module's state, which a forward may change."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, tuple):
            return _rebuilt(value, [self._owned(item) for item in value])
        result: Any
        if isinstance(value, Tensor):
            result = self._copies[id(value)] = self._adopt(value)
        elif isinstance(value, nn.Module):
            self._copy_modules(value.modules())
            result = self._copies[id(value)]
        elif type(value) in _PLAIN_CONTAINERS or _is_copyable_container(value):
            result = self._copies[id(value)] = copy.copy(value)
            self._fill(result)
        elif type(value) is SpectralNorm:
            result = SpectralNormHook(value.name, value.n_power_iterations, value.dim, value.eps)
        else:
            result = self._rebound(value)
        return result

    def _rebound(self, value: Any) -> Any:
        """`value` itself unless it refers to the module, so a hook still fills its own list."""
        if type(value) in _ATOMS:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor):
            self.borrowed.append(value)
        elif isinstance(value, weakref.ref):
            target = self._copies.get(id(value()))
            return value if target is None else weakref.ref(target)
        elif isinstance(value, FunctionType | MethodType | functools.partial | list | tuple | dict):
            self._copies[id(value)] = value  # Ends the recursion if it refers to itself.
            value = self._copies[id(value)] = self._rebind_parts(value)
        elif not isinstance(value, type | ModuleType | nn.Module):
            self._copies[id(value)] = value
            held = list(getattr(value, "__dict__", {}).values())
            self.borrowed += [v for v in held if type(v) not in _ATOMS and isinstance(v, Tensor)]
        return value

    def _rebind_parts(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return _rebuilt(value, [self._rebound(item) for item in value])
        if isinstance(value, dict):
            items = {key: self._rebound(item) for key, item in value.items()}
            if _same(items.values(), value.values()):
                return value
            result = copy.copy(value)
            result.update(items)
            return result
        if isinstance(value, MethodType):
            parts = self._rebound(value.__func__), self._rebound(value.__self__)
            return value if _same(parts, (value.__func__, value.__self__)) else MethodType(*parts)
        if isinstance(value, functools.partial):
            before = value.func, value.args, value.keywords
            func, args, keywords = after = [self._rebound(part) for part in before]
            return value if _same(after, before) else type(value)(func, *args, **keywords)
        return self._rebind_function(value)

    def _rebind_function(self, function: Any) -> Any:
        if hasattr(function, UNCOMPILED_FUNCTION):
            return self._rebound(getattr(function, UNCOMPILED_FUNCTION))
        before = function.__closure__ or ()
        cells = tuple(self._rebind_cell(cell) for cell in before)
        defaults = self._rebound(function.__defaults__)
        keywords = self._rebound(function.__kwdefaults__)
        if _same(
            (*cells, defaults, keywords), (*before, function.__defaults__, function.__kwdefaults__)
        ):
            return function
        result = FunctionType(function.__code__, function.__globals__, None, defaults, cells)
        result.__kwdefaults__ = keywords
        result.__dict__.update(function.__dict__)
        return result

    def _rebind_cell(self, cell: CellType) -> CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # The variable is not assigned yet.
            return cell
        rebound = self._rebound(contents)
        return cell if rebound is contents else self._copies.setdefault(id(cell), CellType(rebound))


def _is_copyable_container(value: Any) -> bool:
    # A subclass with its own setter may be frozen, or tie its items to attributes.
    return isinstance(value, OrderedDict | defaultdict | Counter | deque) and (
        type(value).__setitem__ in _STANDARD_SETTERS
    )


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    if _same(items, sequence):
        return sequence
    return sequence._make(items) if hasattr(sequence, "_make") else type(sequence)(items)
