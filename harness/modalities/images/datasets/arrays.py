"""Read arrays of images and labels, and refuse those that could mean two things."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt, field_validator
from torch import Tensor

from ....core.errors import InputError
from ....data.dataset import Dataset, LoadedData
from ....data.targets import in_single_precision
from ....tasks.classification import Classification
from ....tasks.task import Task
from ..data import ImageData, fifth_of
from ..inputs import ImageInput
from .files import plain_text

MAX_CLASSES = 100_000
_ROUNDING = 2e-3  # Enough for half precision, and less than half a grey level.

Part = tuple[np.ndarray, np.ndarray]


class ArrayDataset(Dataset):
    """Images that come as numbers, in an `.npz` file or a torch dataset.

    The arrays may be NHW, NHWC or NCHW. Where one could mean two things, loading stops and asks for
    one of the settings below.

    A label is a whole number from 0 to 99,999, a string or a one-hot row. Numbers are kept, so the
    labels 1 to 5 make six classes. Without a test part, every fifth example of each class is set
    aside as one. With the task `regression` or `multilabel`, a label is a real number or a row of
    them, and the fifth is drawn at random.

    Args:
        layout: "nchw" or "nhwc". It is needed if both or neither of the two axes has 1 or 3
            entries.
        shape: The (channels, height, width) of images that are flat rows.
        white: The value of a white pixel. It is needed unless the values are floats in [0, 1],
            bytes that pass 16, or numbers from 0 that peak at 255.
        mean: With `std`, how the model's inputs are normalised, as one number or one for each
            channel. Both are 0.5 by default. If you give them, bytes are normalised for you, and
            floats are taken to be normalised already. Add `white=1` to have floats in [0, 1]
            normalised too.
        std: See `mean`.
    """

    layout: Literal["nchw", "nhwc"] | None = None
    shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    white: PositiveFloat | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        return None if value is None else np.ravel(value).tolist()

    def load(self, root: Path) -> LoadedData:
        return self.load_for(root, Classification())

    @abstractmethod
    def load_for(self, root: Path, task: Task) -> LoadedData: ...

    def _assemble(
        self, parts: Sequence[Part], names: Sequence[str] | None, task: Task
    ) -> ImageData:
        """From a training part and perhaps a test part."""
        if (self.mean is None) != (self.std is None):
            raise InputError("Give both dataset.mean and dataset.std, or neither.")
        arrays = [self._channels_first(images) for images, _ in parts]
        if (
            arrays[0].shape[1:] != arrays[-1].shape[1:]
            or arrays[0].dtype.kind != arrays[-1].dtype.kind
        ):
            train, test = (f"{array.dtype} of shape {array.shape[1:]}" for array in arrays)
            raise InputError(f"The training images are {train}, but the test images {test}.")
        if task.has_classes:
            columns = [_label_column(labels, len(images)) for images, labels in parts]
            labels, names = _class_numbers(columns, names)
        else:
            labels = _real_targets(parts)
            names = names if names and labels.shape[1:] == (len(names),) else ()
        inputs = ImageInput(arrays[0].shape[1:], mean=self.mean or 0.5, std=self.std or 0.5)
        images = self._pixels(np.concatenate(arrays))
        if len(parts) == 1:
            data = ImageData.split(images, labels, names, inputs=inputs)
            return replace(data, held_out=fifth_of(labels).numpy())
        count = len(arrays[0])
        return ImageData.of(
            (images[:count], labels[:count]), (images[count:], labels[count:]), names, inputs=inputs
        )

    def _channels_first(self, images: np.ndarray) -> np.ndarray:
        if images.dtype.kind not in "buif" or not images.size:
            raise InputError(f"An array of {images.dtype}, {images.shape}, holds no pixels.")
        if self.shape and images.ndim == 2:
            channels, height, width = self.shape
            if images.shape[1] != math.prod(self.shape):
                raise InputError(f"dataset.shape: {self.shape} is not {images.shape[1]} values.")
            if channels > 1 and self.layout is None:
                raise InputError("Flat colour images need dataset.layout: nchw or nhwc.")
            if self.layout != "nhwc":
                return images.reshape(-1, *self.shape)
            images = images.reshape(-1, height, width, channels)
        if images.ndim == 3:
            images = images[:, None]
        elif images.ndim != 4:
            raise InputError(
                f"The images have the shape {images.shape}, which is not NHW, NHWC or NCHW. "
                "For flat rows, set dataset.shape to [channels, height, width] or, if they are "
                "a table, pass the arrays as dataset=(X, y)."
            )
        elif (self.layout or _evident_layout(images.shape)) == "nhwc":
            images = images.transpose(0, 3, 1, 2)
        if self.shape and images.shape[1:] != self.shape:
            raise InputError(f"dataset.shape: the images are {images.shape[1:]}, not {self.shape}.")
        return images

    def _pixels(self, images: np.ndarray) -> Tensor:
        low, high = float(images.min()), float(images.max())
        if not math.isfinite(high - low):
            raise InputError("The images hold NaN or infinite values.")
        span = f"The images' values run from {low:.4g} to {high:.4g}"
        normalised = self.mean is not None and self.white is None and images.dtype.kind == "f"
        white = 1 if normalised else self.white or _evident_white(images.dtype, low, high)
        if white is None:
            raise InputError(
                f"{span}, so their scale is unclear. Set dataset.white to the value of a white "
                "pixel or, if they are normalised, dataset.mean and dataset.std."
            )
        if white == 255 and images.dtype.kind in "ui" and 0 <= low <= high <= 255:
            return torch.from_numpy(np.ascontiguousarray(images, np.uint8))
        pixels = torch.from_numpy(np.ascontiguousarray(images, np.float32)).div_(white)
        if normalised:
            mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
            if 0 <= low <= high <= 1 and mean.any():
                raise InputError(
                    f"{span}, like pixels that are not normalised yet. To have dataset.mean and "
                    "dataset.std applied to them, set dataset.white to 1."
                )
            pixels.mul_(std).add_(mean)
        if pixels.min() < -_ROUNDING or pixels.max() > 1 + _ROUNDING:
            settings = "dataset.mean and dataset.std" if normalised else "dataset.white"
            raise InputError(f"{span}, which with {settings} leaves pixels outside [0, 1].")
        return pixels.clamp_(0, 1)


def _evident_layout(shape: tuple[int, ...]) -> str:
    first, last = shape[1] in (1, 3), shape[3] in (1, 3)
    if first == last:
        raise InputError(
            f"The images have the shape {shape}, so it is unclear where their channels are. "
            "Set dataset.layout to nchw or nhwc."
        )
    return "nchw" if first else "nhwc"


def _evident_white(dtype: np.dtype, low: float, high: float) -> int | None:
    if dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return 1
    # Bytes that stay this dark are more likely masks, or levels of 0 to 16.
    return 255 if low >= 0 and (high == 255 or (dtype == np.uint8 and high > 16)) else None


def _label_column(labels: np.ndarray, count: int) -> np.ndarray:
    """One whole number or one string for each of `count` images."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise InputError(
            f"There are {count} images, but the labels have the shape {labels.shape}. "
            "Give each image one class, as a number, a name or a one-hot row. For several "
            'targets, set task = "multilabel" or "regression".'
        )
    if labels.dtype.kind in "SU":
        return np.array([class_name(label) for label in labels.tolist()])
    if labels.dtype.kind not in "buif":
        raise InputError(f"The labels are {labels.dtype}, not whole numbers or strings.")
    numbers = labels.astype(np.float64)
    if (bad := np.flatnonzero(numbers != numbers.round().clip(0, MAX_CLASSES - 1))).size:
        raise InputError(
            f"Example {bad[0]} has the label {labels[bad[0]]}, which is not a whole number from 0 "
            f'to {MAX_CLASSES - 1:,}. If the labels are amounts, set task = "regression".'
        )
    return numbers.astype(np.int64)


def _real_targets(parts: Sequence[Part]) -> Tensor:
    """A finite number, or a row of them, for each image."""
    for images, targets in parts:
        if targets.dtype.kind not in "buif":
            raise InputError(f"This task needs numbers as targets, and they are {targets.dtype}.")
        if targets.ndim > 2 or targets.shape != (len(images), *parts[0][1].shape[1:]):
            raise InputError(
                f"There are {len(images)} images, but the targets have the shape {targets.shape}. "
                "Give each image one number, or as many as every other."
            )
    values = torch.from_numpy(np.concatenate([targets for _, targets in parts]).astype(np.float64))
    if len(bad := (~values.float().isfinite()).nonzero()):
        raise InputError(f"Example {int(bad[0, 0])} has a target that is NaN or infinite.")
    return torch.from_numpy(in_single_precision(values.numpy()))


def class_name(label: object) -> str:
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    return plain_text(text).strip()


def _class_numbers(
    columns: Sequence[np.ndarray], names: Sequence[str] | None
) -> tuple[Tensor, Sequence[str]]:
    if columns[0].dtype.kind != columns[-1].dtype.kind:
        raise InputError("The training and test labels must be both numbers or both names.")
    labels = np.concatenate(columns)
    if labels.dtype.kind == "U":
        for row in np.flatnonzero(labels == "")[:1]:
            raise InputError(f"Example {row} has an empty label.")
        names = names or np.unique(columns[0]).tolist()
        numbers = {name: number for number, name in enumerate(names)}
        for name in sorted(set(labels.tolist()) - numbers.keys()):
            raise InputError(f"The label {name!r} is not among the training classes.")
        return torch.tensor([numbers[name] for name in labels.tolist()]), names
    if names and labels.max() >= len(names):
        raise InputError(f"There is a label {labels.max()}, but only {len(names)} class names.")
    return torch.from_numpy(labels), names or [str(n) for n in range(labels.max() + 1)]
