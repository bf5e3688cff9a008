"""The switches for TF32 and cuDNN, which belong to the process and so to the user."""

import threading

import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from harness.core.kernels import repeatable_kernels

HAS_NEW = hasattr(cudnn, "conv")
NEW = (
    [cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn] if HAS_NEW else []
)
OLD_SETTINGS = [
    "pass",
    "cudnn.allow_tf32 = False; cudnn.benchmark = True",
    "cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
]
NEW_SETTINGS = [
    "torch.backends.fp32_precision = 'tf32'",
    "cudnn.conv.fp32_precision = 'ieee'",
    "cuda.matmul.fp32_precision = 'tf32'",
    "mkldnn.conv.fp32_precision = 'bf16'",
    "cudnn.allow_tf32 = False; cudnn.conv.fp32_precision = 'tf32'",
    "torch.set_float32_matmul_precision('high'); cuda.matmul.fp32_precision = 'ieee'",
]
EXACT = [True, False, False, False, "highest", *["ieee"] * len(NEW)]


def switches():
    def read(getter):
        try:
            return getter()
        except RuntimeError:
            return "the two generations disagree"

    old = lambda: cudnn.allow_tf32, lambda: cuda.matmul.allow_tf32
    found = map(read, (*old, torch.get_float32_matmul_precision))
    return [cudnn.deterministic, cudnn.benchmark, *found, *(op.fp32_precision for op in NEW)]


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    cudnn.allow_tf32, cudnn.benchmark = True, False
    torch.set_float32_matmul_precision("highest")
    for holder in [torch.backends, *NEW[2:]] if HAS_NEW else []:
        holder.fp32_precision = "none"


@pytest.mark.parametrize("setting", OLD_SETTINGS + NEW_SETTINGS * HAS_NEW)
def test_they_are_exact_inside_and_the_users_again_after_an_error(setting):
    exec(setting)
    before, inside = switches(), []

    @repeatable_kernels()
    def fail():
        with repeatable_kernels():
            inside.append(switches())
        inside.append(switches())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert inside == [EXACT, EXACT]
    assert switches() == before


def test_a_thread_that_leaves_first_takes_nothing_from_another():
    before, entered, may_leave = switches(), threading.Event(), threading.Event()

    def first():
        with repeatable_kernels():
            entered.set()
            may_leave.wait()

    thread = threading.Thread(target=first)
    thread.start()
    entered.wait()
    with repeatable_kernels():
        may_leave.set()
        thread.join()
        assert switches() == EXACT
    assert switches() == before
