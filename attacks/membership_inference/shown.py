"""The examples that a membership test is shown, and their checks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.core.errors import InputError
from meta.params import Batch

Stage = Callable[[Any, Tensor], Batch]


@dataclass(frozen=True, eq=False)
class Shown:
    """A row of `inputs` and of `targets` for each example. They move to the model by the batch.

    Attributes:
        feed: From rows of `inputs` to what the model takes.
        order: The rows in use.
        stage: What the client's defences do to a batch.
    """

    inputs: Tensor
    targets: Tensor
    feed: Callable[[Tensor], Any]
    device: torch.device
    order: Tensor
    stage: Stage | None = None

    def __len__(self) -> int:
        return len(self.order)

    def shuffled(self, generator: torch.Generator) -> "Shown":
        return replace(self, order=self.order[torch.randperm(len(self), generator=generator)])

    def batch(self, cut: slice) -> Batch:
        rows = self.order[cut]
        batch = self.feed(self.inputs[rows]), self.targets[rows].to(self.device)
        return self.stage(*batch) if self.stage else batch


def as_tensor(value: Any, what: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach().to_dense()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{what} must be a tensor, not a {type(value).__name__}.") from None
    if not tensor.dim():
        raise InputError(f"{what} must have a row for each example, and is one number.")
    # Unlike `isfinite`, this makes no copy.
    if tensor.numel() and not all(end.isfinite() for end in tensor.aminmax()):
        raise InputError(f"{what} hold NaN or infinity.")
    return tensor
