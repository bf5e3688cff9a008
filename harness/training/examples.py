"""Labelled examples that can be cut into batches: a client's real ones, or an attacker's guess."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ..inputs import ImageInput, Inputs
from ..tasks.task import IGNORED as IGNORED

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


@dataclass(frozen=True, eq=False)
class ImageExamples(Examples):
    """Images, as bytes or as floats in [0, 1], and their labels."""

    images: Tensor
    labels: Tensor
    inputs: ImageInput

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, index: Index) -> "ImageExamples":
        return ImageExamples(self.images[index], self.labels[index], self.inputs)

    def pixels(self, index: Index = slice(None)) -> Tensor:
        images = self.images[index]
        return images / 255 if images.dtype == torch.uint8 else images

    def batch(self, index: Index = slice(None)) -> Batch:
        return self.inputs.normalise(self.pixels(index)), self.labels[index]

    def to(self, device: torch.device) -> "ImageExamples":
        if self.images.device == device == self.labels.device:
            return self
        return ImageExamples(self.images.to(device), self.labels.to(device), self.inputs)

    def description(self) -> ImageInput:
        return self.inputs.with_count(len(self))

    def truth(self) -> Params:
        return {"inputs": self.pixels(), "labels": self.labels}

    def mean_image(self) -> Tensor:
        sums = [self.pixels(index).sum(0) for index in self.evaluation_batches()]
        return torch.stack(sums).sum(0) / len(self)
