"""Labelled images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ..examples import Examples, Index
from .inputs import ImageInput


@dataclass(frozen=True, eq=False)
class ImageExamples(Examples):
    """Images and their labels, as `LocalTraining` and attacks take them.

    Attributes:
        images: Bytes, or floats in [0, 1], of the shape [count, channels, height, width].
        labels: The target of each image.
        inputs: How they are normalised for the model.
    """

    images: Tensor
    labels: Tensor
    inputs: ImageInput

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        images = torch.cat([part.images for part in parts])
        return cls(images, torch.cat([part.labels for part in parts]), parts[0].inputs)

    def __len__(self) -> int:
        return len(self.images)

    def subset(self, index: Index) -> "ImageExamples":
        return ImageExamples(self.images[index], self.labels[index], self.inputs)

    def pixels(self, index: Index = slice(None)) -> Tensor:
        """The images at `index`, as floats in [0, 1]."""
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
        """The mean of all the images, in [0, 1]."""
        sums = [self.pixels(index).sum(0) for index in self.evaluation_batches()]
        return torch.stack(sums).sum(0) / len(self)
