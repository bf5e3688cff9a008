"""What a traced meta-step depends on, so that a change to any of it is noticed."""

import dis
import functools
from collections.abc import Hashable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..internals.modules import BUFFERS, CHILDREN, HOOK_TABLES, PARAMETERS

_PLAIN = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_CONTAINERS = (list, tuple, dict)
_TABLES = (PARAMETERS, BUFFERS, CHILDREN, *HOOK_TABLES)
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled", "_ceiling"}
# A loss may refer to a whole data set, which is too much to look through at every step.
_DEPTH, _MOST_ITEMS = 3, 256


class Snapshot:
    """A module's tensors, which are a graph's inputs, and the Python values that it bakes in."""

    def __init__(self, root: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.constants: list[Hashable] = []
        # Each object met is held, so that no other takes its id.
        self._places: dict[int, tuple[int, Any]] = {}
        self._add([root], _DEPTH)

    def _add(self, values: Iterable[Any], depth: int) -> None:
        note, places = self.constants.append, self._places
        for value in values:
            if type(value) in _PLAIN:
                note(value)
            elif isinstance(value, _CONTAINERS) and depth and len(value) <= _MOST_ITEMS:
                note((*value,) if isinstance(value, dict) else len(value))
                self._add(value.values() if isinstance(value, dict) else value, depth - 1)
            elif id(value) in places:
                note((places[id(value)][0],))
            else:
                places[id(value)] = len(places), value
                if isinstance(value, nn.Module):
                    note(id(value))
                    self._add(_parts_of_module(value), _DEPTH)
                elif isinstance(value, Tensor) and value.layout == torch.strided:
                    note(Tensor)
                    self.tensors.append(value)
                else:
                    note(id(value))
                    self._add(_parts_of(value) if depth else (), depth - 1)


def _parts_of_module(module: nn.Module) -> list[Any]:
    state = module.__dict__
    parts = [state[name] for name in state if name not in _BOOKKEEPING]
    for table in filter(None, map(state.get, _TABLES)):
        parts += table.values() if isinstance(table, dict) else sorted(table)
    return parts + _globals_of(type(module).forward)


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        return [*_closure_of(value), *_globals_of(value)]
    if isinstance(value, type | ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).values())


def _closure_of(function: FunctionType) -> list[Any]:
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable is not assigned yet.
            found.append(None)
    return found


def _globals_of(function: Any) -> list[Any]:
    if type(function) is not FunctionType or (function.__module__ or "").startswith("torch."):
        return []
    return [function.__globals__.get(name) for name in _global_names(function.__code__)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = (inner for inner in code.co_consts if isinstance(inner, CodeType))
    return tuple(dict.fromkeys(names + [name for inner in nested for name in _global_names(inner)]))
