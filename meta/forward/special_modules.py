"""The kinds of module that a plain structural copy would get wrong."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..internals import buffers_of, children_of, kernels, parameters_of, unsupported
from ..internals.modules import (
    CHILDREN,
    COMPILED_CALL,
    COMPILED_WRAPPER_MARK,
    HOOK_TABLES,
    SPECTRAL_NORM,
    SPECTRAL_VECTORS,
    UNCOMPILED_MODULE,
    is_caching_parametrizations,
)

GRAPH_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")

SUSPECT_CLASSES: tuple[type, ...] = (
    torch.jit.ScriptModule,
    nn.parallel.DistributedDataParallel,
    parametrize.ParametrizationList,
    *([nn.Module] if kernels.weight_norm is None else []),
)
"""`require_supported` passes any other module, unless it has lazy tensors."""

ADJUSTED_CLASSES = nn.RNNBase, nn.DataParallel
ADJUSTED_ATTRIBUTES = frozenset({COMPILED_CALL, COMPILED_WRAPPER_MARK, "cached"})
"""`prepare_copy` leaves a module as it is, unless it has such a class or attribute."""


def require_supported(module: nn.Module, prefix: str) -> None:
    """Refuse a module whose weights cannot be substituted. `prefix` is its path, with a dot."""
    if isinstance(module, torch.jit.ScriptModule):
        if module.state_dict():
            raise TypeError(
                f"{_describe(module, prefix)} is TorchScript, which keeps its weights out of "
                "reach. Use the module as it was before torch.jit.script or torch.jit.trace."
            )
        return
    if isinstance(module, nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"{_describe(module, prefix)} synchronises the gradients of its own weights only. "
            "Use its .module, and reduce the gradients yourself."
        )
    tensors = *parameters_of(module).values(), *buffers_of(module).values()
    if any(tensor is not None and is_lazy(tensor) for tensor in tensors):
        raise ValueError(
            f"{_describe(module, prefix)} is lazy and has no weights yet. "
            "Call the model once on an input first."
        )
    if isinstance(module, parametrize.ParametrizationList):
        _require_known_parametrizations(module, prefix)
    if kernels.weight_norm is None and any(
        "WeightNorm" in type(part).__name__ for part in (module, *_hooks(module))
    ):
        raise unsupported("The second derivative of weight_norm", "its kernel's name")


def _require_known_parametrizations(steps: nn.Module, prefix: str) -> None:
    if is_caching_parametrizations():
        raise RuntimeError(
            f"Inside parametrize.cached(), {_describe(steps, prefix)} would reuse weights from "
            "another call. Make the call outside that block."
        )
    for step in children_of(steps).values():
        kind = type(step)
        if kind.__module__ == parametrizations.__name__ and "Spectral" in kind.__name__:
            is_known = kind is SPECTRAL_NORM and {*buffers_of(step)} in ({*SPECTRAL_VECTORS}, set())
            if not is_known:
                raise unsupported("The derivative of spectral_norm", "its class and its vectors")


def require_weights_without_hooks(method: MethodType) -> None:
    """Refuse a method that would read a weight which only calling its module recomputes."""
    module: Any = method.__self__
    recomputing = prune.BasePruningMethod, SpectralNorm, WeightNorm
    if method != module.__call__ and any(isinstance(h, recomputing) for h in _hooks(module)):
        raise TypeError(
            f"This {type(module).__name__} computes a weight in a hook, which its method "
            f"{method.__name__} does not run. Pass the module, or use torch.nn.utils.parametrize."
        )


def _hooks(module: nn.Module) -> list[Any]:
    tables = (module.__dict__.get(key) for key in HOOK_TABLES)
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def graph_caches(module: nn.Module) -> list[str]:
    """The attributes by which a PyG layer would answer for an earlier graph."""
    state = module.__dict__
    return [key for key in GRAPH_CACHES if key in state] if state.get("cached") is True else []


def prepare_copy(copy: nn.Module) -> None:
    """Cut the ties between a fresh copy and the original's compiled code, caches and devices."""
    state = copy.__dict__
    state.pop(COMPILED_CALL, None)
    if COMPILED_WRAPPER_MARK in state:  # Known without importing the compiler.
        if UNCOMPILED_MODULE not in state[CHILDREN]:
            raise unsupported("A compiled module", UNCOMPILED_MODULE, "Pass the uncompiled one")
        state["forward"] = state[CHILDREN][UNCOMPILED_MODULE].__call__
    elif caches := graph_caches(copy):
        state.update(dict.fromkeys(caches))
    elif isinstance(copy, nn.RNNBase):
        # On a GPU, flattening would move the caller's tensors to new storage.
        state["flatten_parameters"] = _do_nothing
    elif isinstance(copy, nn.DataParallel):
        # Replicas run in other threads, beyond this thread's replacements and checks.
        state["device_ids"] = state["device_ids"][:1]


def _do_nothing() -> None:
    pass


def _describe(module: nn.Module, prefix: str) -> str:
    return f"{type(module).__name__} {prefix[:-1]!r}" if prefix else type(module).__name__
