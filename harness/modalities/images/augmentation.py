"""The usual augmentations of small images, each drawn for every image on its own."""

from abc import abstractmethod
from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import pad

from ...core.registry import SettingError
from ..augmentation import AUGMENTATIONS, Augmentation
from ..examples import Examples
from .examples import ImageExamples


class _OfImages(Augmentation):
    @abstractmethod
    def _change(self, images: Tensor, generator: torch.Generator) -> Tensor: ...

    def apply(self, examples: Examples, generator: torch.Generator) -> Examples:
        if not isinstance(examples, ImageExamples):
            raise SettingError("augment", f"{AUGMENTATIONS.name_of(self)!r} applies to images.")
        return replace(examples, images=self._change(examples.images, generator))


@AUGMENTATIONS.register("flip")
class Flip(_OfImages):
    """Mirror half of the images, left to right."""

    def _change(self, images: Tensor, generator: torch.Generator) -> Tensor:
        is_flipped = torch.rand(len(images), 1, 1, 1, generator=generator) < 0.5
        return images.flip(-1).where(is_flipped, images)


@AUGMENTATIONS.register("crop")
class Crop(_OfImages):
    """Pad with `padding` black pixels on each side, and cut the image's size out at random."""

    padding: PositiveInt = 4

    def _change(self, images: Tensor, generator: torch.Generator) -> Tensor:
        count, _, height, width = images.shape
        if self.padding >= min(height, width):
            raise SettingError(
                "augment", f"a padding of {self.padding} can crop all of an image away."
            )
        windows = pad(images, [self.padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * self.padding + 1, (2, count), generator=generator)
        return windows[torch.arange(count), :, top, left].contiguous()
