"""Labelled examples that can be cut into batches: a client's real ones, or an attacker's guess."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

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
    def to(self, device: torch.device) -> "Examples": ...

    @abstractmethod
    def description(self) -> Inputs:
        """What a server may know of these examples."""

    @abstractmethod
    def truth(self) -> Params:
        """What a reconstruction is scored against: at least `inputs` and `labels`."""

    def evaluation_batches(self) -> list[Index]:
        """Cuts that bound memory when no gradient is taken."""
        return [slice(start, start + 256) for start in range(0, len(self), 256)]
