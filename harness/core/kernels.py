"""Make a GPU compute in full float32, and repeat itself.

cuDNN rounds a convolution's operands to TF32 by default, which keeps 10 bits. A gradient that was
made or replayed that way hides detail, so a leak would look smaller than it is.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

_lock = threading.Lock()
_outermost = ExitStack()
_open_blocks = 0


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Turn TF32 off and make cuDNN deterministic.

    The switches belong to the process, so they go back when the last thread leaves its block.
    """
    global _open_blocks
    with _lock:
        if not _open_blocks:
            _outermost.enter_context(_switched())
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _outermost.close()


@contextmanager
def _switched() -> Iterator[None]:
    """torch 2.9 added `fp32_precision` beside `allow_tf32`. Writing the old switch overwrites the
    new ones, and reading it raises where they disagree. So both are set, and both put back."""
    with ExitStack() as undo:
        for name, value in (("deterministic", True), ("benchmark", False)):
            undo.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        operations = _operations_with_a_precision()
        for operation in operations:
            undo.callback(_restore_precision, operation, operation.fp32_precision)
            operation.fp32_precision = "ieee"
        undo.callback(setattr, cudnn, "allow_tf32", _cudnn_allowed_tf32())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield


def _operations_with_a_precision() -> list[Any]:
    places = [(cuda, "matmul"), (mkldnn, "matmul")]
    places += [(backend, name) for backend in (cudnn, mkldnn) for name in ("conv", "rnn")]
    return [getattr(backend, name) for backend, name in places] if hasattr(cudnn, "conv") else []


def _cudnn_allowed_tf32() -> bool:
    try:
        return cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the new switches, which are off by now.
        return True


def _restore_precision(operation: Any, precision: str) -> None:
    operation.fp32_precision = "none"  # It then follows the general setting, as it may have before.
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
