from contextlib import contextmanager

import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.core.float64 import has_float64


class Watch(TorchFunctionMode):
    """Sees where layers run, and each fault of the device, even one that a fallback swallows."""

    def __init__(self, device):
        super().__init__()
        self.device, self.layers, self.with_tf32, self.faults = device, 0, 0, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (F.linear, F.conv2d, torch.addmm) and args[0].device == self.device:
            self.layers += 1
            cudnn = torch.backends.cudnn
            self.with_tf32 += cudnn.allow_tf32 or not cudnn.deterministic
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, TypeError) as error:
            if "device" in str(error):
                self.faults.append(f"{func}: {error}")
            raise


@pytest.fixture
def on_device(device, with_tf32):
    """A block that gives its name, in which layers must run there, exactly and with no fault."""
    has_float64(device)  # Its one trial may raise.

    @contextmanager
    def block():
        with Watch(device) as watch:
            yield str(device)
        assert watch.layers
        assert not watch.with_tf32
        assert not watch.faults

    return block
