"""An image dataset in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ...core.errors import InputError
from ...data.dataset import LoadedData, digest_of, victim_rows
from ...data.targets import held_out_fifth
from ..examples import Examples
from .examples import ImageExamples
from .inputs import ImageInput

MAX_POOL_IMAGES = 500
MAX_POOL_BYTES = 8 * 2**20


@dataclass(frozen=True, eq=False)
class ImageData(LoadedData):
    """An image dataset in memory, for a `Dataset` of your own to return from `load`.

    Make one with `of` if you have a test set, and otherwise with `split`. Images have the shape
    [count, channels, height, width]. The model gets `(pixels - 0.5) / 0.5`, unless you pass
    `inputs` with another normalisation.

    Attributes:
        train: The images that clients share.
        test: The public images.
        class_names: The name of each class, by its number.
        credit: Who made the data. Reports show it.
    """

    train: ImageExamples
    test: ImageExamples
    class_names: Sequence[str]
    credit: str = ""
    held_out: np.ndarray | None = None
    folders: np.ndarray | None = None
    """The client's folder that each training image came from."""

    @classmethod
    def of(
        cls,
        train: tuple[Tensor, Tensor],
        test: tuple[Tensor, Tensor],
        class_names: Sequence[str],
        credit: str = "",
        inputs: ImageInput | None = None,
    ) -> "ImageData":
        """From `(images, labels)` pairs, with images as bytes or as floats in [0, 1]."""
        # Constants, since statistics of the training images would be private.
        inputs = inputs or ImageInput(train[0].shape[1:], mean=0.5, std=0.5)
        return cls(ImageExamples(*train, inputs), ImageExamples(*test, inputs), class_names, credit)

    @classmethod
    def split(
        cls,
        images: Tensor,
        labels: Tensor,
        class_names: Sequence[str],
        credit: str = "",
        inputs: ImageInput | None = None,
    ) -> "ImageData":
        """From one set: every fifth example of each class becomes a test example.

        `labels` may also be real numbers, or rows of them, of which a fifth is drawn.
        """
        held_out = fifth_of(labels)
        train, test = ((images[rows], labels[rows]) for rows in (~held_out, held_out))
        return cls.of(train, test, class_names, credit, inputs)

    def column(self, name: str) -> np.ndarray:
        return (
            self.folders if name == "folder" and self.folders is not None else super().column(name)
        )

    @property
    def inputs(self) -> ImageInput:
        return self.train.inputs

    @property
    def row_labels(self) -> Tensor:
        return self.train.labels

    def shard(self, rows: Tensor) -> ImageExamples:
        return self.train.subset(rows)

    def part_of_shard(self, rows: np.ndarray, positions: Tensor) -> ImageExamples:
        # Each row is an example, so the rest of the shard need not be copied.
        return self.shard(torch.from_numpy(rows[positions.numpy()]))

    def test_examples(self) -> ImageExamples:
        return self.test

    def public_knowledge(self) -> Params:
        return image_knowledge(self.test)

    def draw_victims(self, count: int, size: int, seed: int) -> tuple[list[Examples], Params]:
        """Test images, which a checkpoint has not seen. The training images stand for public."""
        chosen = victim_rows(len(self.test), count, size, seed, "test images")
        return [self.test.subset(rows) for rows in chosen], image_knowledge(self.train)

    def normalised(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> "ImageData":
        usual = self.inputs
        inputs = ImageInput(usual.shape, 1, mean or usual.mean, std or usual.std)
        train, test = (replace(split, inputs=inputs) for split in (self.train, self.test))
        return replace(self, train=train, test=test)

    def digest(self) -> str:
        return digest_of(self.train.images, self.train.labels, self.test.images, self.test.labels)


def fifth_of(labels: Tensor) -> Tensor:
    """Marks the examples that become the test set, where there is no other."""
    if labels.is_floating_point() or labels.dim() > 1:
        return torch.from_numpy(held_out_fifth(labels.numpy()))
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        held_out[(labels == label).nonzero()[4::5]] = True
    if not held_out.any():
        raise InputError("No class has five examples, so none can be set aside for testing.")
    return held_out


def image_knowledge(public: ImageExamples) -> Params:
    """The mean of public images, and a pool of them that is small enough for every truth file."""
    fitting = MAX_POOL_BYTES // public.images[0].nbytes
    size = min(len(public), MAX_POOL_IMAGES, fitting)
    rows = torch.arange(size) * len(public) // max(size, 1)
    known, labels = {"mean_image": public.mean_image(), "pool": public.images[rows]}, public.labels
    if labels.dim() == 1 and not labels.is_floating_point() and labels.min() >= 0:
        known["class_shares"] = labels.bincount() / len(labels)
    return known
