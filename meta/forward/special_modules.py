"""The kinds of module that a plain structural copy would get wrong."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize
from torch.nn.utils.parametrizations import _SpectralNorm

from .spectral_norm import SpectralNormParametrization

GRAPH_CACHES = ("_cached_edge_index", "_cached_adj_t", "_cached_x", "_cached_h")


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
    for tensor in (*module._parameters.values(), *module._buffers.values()):
        if tensor is not None and is_lazy(tensor):
            raise ValueError(
                f"{_describe(module, prefix)} is lazy and has no weights yet. "
                "Call the model once on an input first."
            )
    if parametrize._cache_enabled and parametrize.is_parametrized(module):
        raise RuntimeError(
            f"Inside parametrize.cached(), {_describe(module, prefix)} would reuse weights from "
            "another call. Make the call outside that block."
        )


def graph_caches(module: nn.Module) -> list[str]:
    """The attributes by which a PyG layer would answer for an earlier graph."""
    state = module.__dict__
    return [key for key in GRAPH_CACHES if key in state] if state.get("cached") is True else []


def class_for_copy(module: nn.Module) -> type[nn.Module]:
    return SpectralNormParametrization if type(module) is _SpectralNorm else type(module)


def prepare_copy(copy: nn.Module) -> None:
    """Cut the ties between a fresh copy and the original's compiled code, caches and devices."""
    state = copy.__dict__
    state.pop("_compiled_call_impl", None)
    if "dynamo_ctx" in state:  # torch.compile's wrapper, known without importing the compiler
        state["forward"] = state["_modules"]["_orig_mod"].__call__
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
