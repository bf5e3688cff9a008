"""Swap torch functions for forms whose higher derivatives are right, in this thread only."""

from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..internals.autograd import recording_checkpoint, wrap_recomputation
from ..internals.kernels import run_body
from . import (
    activation,
    attention,
    batch_norm,
    convolution,
    embedding,
    layout,
    linear,
    normalization,
    pooling,
    transposed_convolution,
)

_REPLACEMENTS = batch_norm.REPLACEMENTS | convolution.REPLACEMENTS | pooling.REPLACEMENTS
_REPLACEMENTS |= layout.REPLACEMENTS | activation.REPLACEMENTS | attention.REPLACEMENTS
_REPLACEMENTS |= embedding.REPLACEMENTS | normalization.REPLACEMENTS
_REPLACEMENTS |= transposed_convolution.REPLACEMENTS


def is_replaced(func: Callable[..., Any]) -> bool:
    """Whether `SmoothOps` does more than call `func`, outside `torch.func`."""
    return func in _REPLACEMENTS or func is F.multi_head_attention_forward


class SmoothOps(TorchFunctionMode):
    """While entered, calls to the replaced torch functions go to their replacements."""

    def __init__(self) -> None:
        # A checkpoint around the whole block enters the mode again by itself.
        self._enclosing_checkpoint = recording_checkpoint()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(func)
        if replacement is not None:
            self._extend_to_recomputation()
            return replacement(*args, **kwargs)
        if func is F.linear:
            self._extend_to_recomputation()
            return linear.linear(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            self._extend_to_recomputation()
            # A mode is off inside the function that it handles, and this one calls attention.
            with SmoothOps():
                return run_body(func, types, args, kwargs)
        return func(*args, **kwargs)

    def _extend_to_recomputation(self) -> None:
        checkpoint = recording_checkpoint()
        if checkpoint is not None and checkpoint is not self._enclosing_checkpoint:
            wrap_recomputation(checkpoint, _Recompute, copy_context())


@dataclass(frozen=True)
class _Recompute:
    """A checkpoint reruns during backward, and must save the tensors that its first run did."""

    rerun: Callable[..., Any]
    context: Context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with SmoothOps():
            return self.context.copy().run(self.rerun, *args, **kwargs)
