"""Labelled examples that can be cut into batches: a client's real ones, or an attacker's guess."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ..core.errors import InputError
from .inputs import Inputs

Index = slice | Tensor


class Examples(ABC):
    """A sequence of labelled examples."""

    labels: Tensor
    """The target of each."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def subset(self, index: Index) -> "Examples":
        """The examples at `index`, in that order."""

    @abstractmethod
    def batch(self, index: Index = slice(None)) -> Batch:
        """Model inputs and targets for the examples at `index`."""

    @abstractmethod
    def to(self, device: torch.device) -> "Examples":
        """The same examples, on `device`."""

    @abstractmethod
    def description(self) -> Inputs:
        """What a server may know of these examples."""

    @abstractmethod
    def truth(self) -> Params:
        """What a reconstruction is scored against: at least `inputs` and `labels`."""

    def evaluation_batches(self) -> list[Index]:
        """Cuts that bound memory when no gradient is taken."""
        return [slice(start, start + 256) for start in range(0, len(self), 256)]

    def in_batches(self, schedule: Sequence[slice], generator: torch.Generator) -> "Examples":
        """These shuffled examples, in the order in which a client lets `schedule` cut them."""
        return self

    def fingerprints(self) -> list[bytes]:
        """Equal for examples with equal inputs, whatever their targets."""
        found: list[bytes] = []
        for cut in self.evaluation_batches():
            part = self.subset(cut)
            inputs = _inputs(part)
            if all(len(tensor) == len(part) for tensor in inputs):
                found += map(_digest, zip(*inputs, strict=True))
            else:
                found += [_digest(_inputs(part.subset(slice(n, n + 1)))) for n in range(len(part))]
        return found

    def sample(self, size: int, rng: np.random.Generator) -> "Examples":
        """What a smaller client might hold: `size` of these, which is at most `largest_sample`."""
        return self.subset(torch.from_numpy(rng.permutation(len(self))[:size]))

    def largest_sample(self) -> int:
        """The largest size that `sample` can give."""
        return len(self)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The examples of several clients, one client after another."""
        raise InputError(
            f"{cls.__name__} has no method `joined`, to put clients' examples together."
        )


def _inputs(examples: Examples) -> list[np.ndarray]:
    inputs = (tensor for name, tensor in examples.truth().items() if name != "labels")
    return [tensor.detach().cpu().float().contiguous().numpy() for tensor in inputs]


def _digest(arrays: Sequence[np.ndarray]) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
