"""Refuse a run that cannot fit in memory, and name the setting to change."""

import math

from torch import nn

from harness.core.memory import check_memory
from harness.modalities.inputs import Inputs

# A pixel as a float, with the activations and gradients of a small convolutional network.
_BYTES_PER_NUMBER = 128
_BYTES_PER_PROCESS = 2**29


def check_examples(count: int, inputs: Inputs) -> None:
    """`count` examples that one update is made of."""
    shape, noun = inputs.example_shape, inputs.noun
    each, size = math.prod(shape) * _BYTES_PER_NUMBER, "x".join(map(str, shape))
    check_memory(each, f"shape: one {noun} of {size}", "Give a smaller --shape or dataset.size.")
    check_memory(count * each, f"examples: {count:,} {noun}s of {size}", "Lower --examples.")


def check_updates(count: int, model: nn.Module, setting: str) -> None:
    """`count` updates that are held at once, each as it was sent and as it was read."""
    each = 2 * sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    flag = "--" + setting.replace("_", "-")
    check_memory(count * each, f"{setting}: {count:,} updates of this model", f"Lower {flag}.")


def check_processes(count: int) -> None:
    check_memory(count * _BYTES_PER_PROCESS, f"jobs: {count:,} processes", "Lower --jobs.")
