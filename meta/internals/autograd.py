"""What autograd is doing now: a custom Function, a backward pass, a checkpoint."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils import checkpoint

from .lookup import find, trial, unsupported

_is_forward_ad_on = find("torch._C._is_fwd_grad_enabled")
_will_execute = find("torch._C._will_engine_execute_node")
_top_hooks = find("torch._C._autograd._top_saved_tensors_default_hooks")
FUNCTION_OF_NODE = "_forward_cls"
LEAF_OF_NODE = "variable"
RECORD_IN_HOOK = "frame"
RERUN_IN_RECORD = "recompute_fn"


class _AsksInside(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> bool:
        return _is_forward_ad_on()


@trial
def _tells_functions_apart() -> bool:
    # Forward-mode AD is off inside a custom Function, and hardly anywhere else.
    return _is_forward_ad_on() and not _AsksInside.apply()


surely_outside_function: Callable[[], bool] = (
    _is_forward_ad_on if _tells_functions_apart() else lambda: False
)
"""False inside the `forward` of a custom Function, and wherever that cannot be ruled out."""


def function_of(node: Any) -> Any:
    """The custom Function that made an autograd node. None for torch's own operations."""
    if not isinstance(node, BackwardCFunction):
        return None
    if not hasattr(node, FUNCTION_OF_NODE):
        raise unsupported("Checking a custom autograd.Function", f"node.{FUNCTION_OF_NODE}")
    return getattr(node, FUNCTION_OF_NODE)


@trial
def _names_leaves() -> bool:
    leaf = torch.ones(1, requires_grad=True)
    return getattr(get_gradient_edge(leaf).node, LEAF_OF_NODE) is leaf


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` an autograd node fills. None for an operation's node."""
    if not _names_leaves():
        raise unsupported("Following a stored tensor to its sources", f"node.{LEAF_OF_NODE}")
    return None if node.next_functions else getattr(node, LEAF_OF_NODE, None)


@trial
def _foresees_nodes() -> bool:
    leaves = [torch.ones(1, requires_grad=True) for _ in range(2)]
    used, unused = (leaf * 2 for leaf in leaves)
    total = used + unused
    seen: list[bool] = []
    total.register_hook(lambda _: seen.extend(_will_execute(x.grad_fn) for x in (used, unused)))
    torch.autograd.grad(total, leaves[0], retain_graph=True)
    torch.autograd.grad(total, used, retain_graph=True)
    total.backward()
    return seen == [True, False, True, False, True, True]


def may_execute(node: Any) -> bool:
    """False only if the running backward pass has no use for a gradient sent to `node`."""
    return node is not None and (not _foresees_nodes() or _will_execute(node))


def recording_checkpoint() -> Any:
    """A token for the innermost non-reentrant checkpoint that is recording now, or None."""
    if _shows_hooks():
        hooks = _top_hooks(True)
        if hooks is None:
            return None
        if _exposes_records():
            return _record_in(hooks[0])
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(checkpoint):
        frame = frame.f_back
    return frame


def wrap_recomputation(token: Any, wrapper: Any, *args: Any) -> None:
    """Have a checkpoint recompute through `wrapper(rerun, *args)`, a class, unless it does."""
    if isinstance(token, FrameType):
        raise unsupported(
            "Checkpointing inside a functional call",
            "the record that a checkpoint keeps",
            "Turn checkpointing off",
        )
    rerun = getattr(token, RERUN_IN_RECORD)
    if not isinstance(rerun, wrapper):
        setattr(token, RERUN_IN_RECORD, wrapper(rerun, *args))


def _record_in(pack: Any) -> Any:
    pack = inspect.unwrap(pack)
    if not inspect.isfunction(pack) or pack.__module__ != checkpoint.__name__:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    return cells[RECORD_IN_HOOK].cell_contents if RECORD_IN_HOOK in cells else None


@trial
def _shows_hooks() -> bool:
    with saved_tensors_hooks(Tensor.detach, Tensor.clone):
        inside = _top_hooks(True)
    return _top_hooks(True) is None and inside[0] is Tensor.detach


@trial
def _exposes_records() -> bool:
    reruns = []

    def counted(rerun: Callable[..., Any], *args: Any) -> Any:
        reruns.append(1)
        return rerun(*args)

    def region(x: Tensor) -> Tensor:
        record = _record_in(_top_hooks(True)[0])
        if record is not None:
            rerun = getattr(record, RERUN_IN_RECORD)
            setattr(record, RERUN_IN_RECORD, partial(counted, rerun))
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    checkpoint.checkpoint(region, x, use_reentrant=False, preserve_rng_state=False).backward()
    return reruns == [1]
