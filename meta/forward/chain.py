"""Run a `Sequential` of torch's dense layers and activations straight on the substitutes.

On a small model, the copy and the guard cost more than the arithmetic. Here they would have
nothing to do: no code but torch's runs, and it keeps no state and writes to no weight. Nothing is
remembered between calls, so a model that has been changed is judged as it is now.
"""

import operator
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from ..internals.modules import CHILDREN, HOOK_TABLES, PARAMETERS, may_have_global_hooks
from ..ops.linear import linear

Step = nn.Module | tuple[Tensor, Tensor | None]
"""A layer that holds no tensors, or a dense layer's weight and bias."""

_LAYERS = nn.Sequential, nn.Linear, nn.Identity, nn.Flatten, nn.Dropout, nn.Softmax, nn.LogSoftmax
_ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh
_TORCHS_OWN = {
    cls: (cls.forward, cls.__call__)
    for cls in (*_LAYERS, *_ACTIVATIONS)
    if all(
        getattr(method, "__globals__", {}).get("__package__") == nn.modules.__name__
        for method in (cls.forward, cls.__call__)
    )
}
_INERT = frozenset({bool, int, float, str, type(None), dict, OrderedDict, set})
_PLAIN = frozenset({Tensor, nn.Parameter, type(None)})
_hook_tables_in = operator.itemgetter(*HOOK_TABLES)


def as_chain(module: nn.Module, given: dict[int, Tensor]) -> list[Step] | None:
    """The steps of a module without buffers, or None if it needs the copy and the guard.

    Args:
        given: The substitutes, by the id of the tensor that each replaces.
    """
    steps: list[Step] = []
    try:
        return steps if _add_steps(module, given, steps) and not may_have_global_hooks() else None
    except KeyError:  # A layer lacks a table or a parameter that torch gives it.
        return None


def run_chain(steps: list[Step], value: Tensor) -> Tensor:
    for step in steps:
        value = linear(value, *step) if isinstance(step, tuple) else step.forward(value)
    return value


def _add_steps(module: Any, given: dict[int, Tensor], steps: list[Step]) -> bool:
    cls = type(module)
    if cls not in _TORCHS_OWN or _TORCHS_OWN[cls] != (cls.forward, cls.__call__):
        return False
    state = module.__dict__
    if any(_hook_tables_in(state)) or not _INERT.issuperset(map(type, state.values())):
        return False
    own = state[PARAMETERS]
    if cls is nn.Linear:
        weight, bias = own["weight"], own["bias"]
        weight, bias = given.get(id(weight), weight), given.get(id(bias), bias)
        steps.append((weight, bias))
        return type(weight) in _PLAIN and type(bias) in _PLAIN
    if cls is nn.Sequential:
        return all(_add_steps(child, given, steps) for child in state[CHILDREN].values())
    # Until a dense layer has made a new tensor, the value may be a weight that was passed as input.
    may_write_weight = state.get("inplace") and tuple not in map(type, steps)
    steps.append(module)
    return not own and not may_write_weight
