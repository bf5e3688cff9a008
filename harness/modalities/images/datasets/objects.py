"""A torch `Dataset` that is passed from Python."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import field_serializer, field_validator
from torch.utils import data

from ....core.errors import InputError
from ....core.randomness import borrowed_global_generators
from ....data.dataset import DATASETS
from ....tasks.task import Task
from ..data import ImageData
from .arrays import ArrayDataset, Part, class_name
from .bit_depth import WhiteLevel, is_deep_grey, white_is_zero
from .files import MAX_SET_BYTES, as_shown, to_tensor


@DATASETS.register("torch")
class TorchDataset(ArrayDataset):
    """torch datasets of (image, label) pairs. Each is read once, so a random transform is fixed.

    Pass a `Dataset`, an `IterableDataset` or a `(train, test)` pair as `dataset=`. An example may
    also be a dict with the keys "image" and "label". Images are PIL images, tensors or arrays of
    one size, and class names come from `.classes`. `ArrayDataset` describes the labels and the
    settings `layout`, `shape`, `white`, `mean` and `std`.

    Args:
        train: The examples that clients share.
        test: By default, every fifth example of each class in `train`.
    """

    train: Any
    test: Any = None

    @field_validator("train", "test")
    @classmethod
    def _is_dataset(cls, value: Any) -> Any:
        if not isinstance(value, data.Dataset | None):
            raise ValueError(f"{value!r} is no torch Dataset. Pass one from Python as dataset=.")
        return value

    @field_serializer("train", "test", when_used="json-unless-none")
    def _title(self, dataset: Any) -> str:
        return f"<{type(dataset).__qualname__}>"

    @classmethod
    def recognise(cls, value: Any) -> "TorchDataset | None":
        parts = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
        return cls(train=parts[0], test=parts[1]) if isinstance(parts[0], data.Dataset) else None

    def load_for(self, root: Path, task: Task) -> ImageData:
        datasets = [self.train] if self.test is None else [self.train, self.test]
        names = [_class_names(dataset) for dataset in datasets]
        try:
            if names[0] and names[-1] and names[0] != names[-1]:
                raise InputError("The training and test sets list different classes.")
            scale = WhiteLevel()
            # The server and every worker must draw the same random transforms.
            with borrowed_global_generators(0):
                parts = [_read(dataset, self.white, scale) for dataset in datasets]
            scale.check()
            return self._assemble(parts, names[0], task)
        except InputError as error:
            raise InputError(f"dataset {self._title(self.train)}: {error}") from None


def _class_names(dataset: Any) -> list[str] | None:
    while isinstance(dataset, data.Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    # A target transform may renumber the classes.
    if not isinstance(names, list | tuple) or getattr(dataset, "target_transform", None):
        return None
    return [class_name(name) for name in names]


def _items(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, data.IterableDataset):
        return iter(dataset)
    if not hasattr(dataset, "__len__"):
        raise InputError("It has no __len__, and is no IterableDataset.")
    return (dataset[index] for index in range(len(dataset)))


def _read(dataset: Any, white: float | None, scale: WhiteLevel) -> Part:
    images: list[np.ndarray] = []
    labels: list[np.ndarray] = []
    for index, item in enumerate(_items(dataset)):
        image, label = (_as_array(part, white, scale) for part in _image_and_label(item, index))
        images.append(image)
        labels.append(label)
        if _kind(image, label) != _kind(images[0], labels[0]):
            raise InputError(
                f"Example {index} is {_kind(image, label)}, but example 0 is "
                f"{_kind(images[0], labels[0])}. Add a transform that makes them alike."
            )
        if len(images) * image.nbytes > MAX_SET_BYTES:
            raise InputError(f"It takes more than {MAX_SET_BYTES // 2**30} GiB. Pass a Subset.")
    if not images:
        raise InputError("It is empty.")
    return np.stack(images), np.stack(labels)


def _kind(image: np.ndarray, label: np.ndarray) -> str:
    return f"{image.dtype} of shape {image.shape} with a label of shape {label.shape}"


def _image_and_label(item: Any, index: int) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    if isinstance(item, Mapping) and "image" in item and "label" in item:
        return item["image"], item["label"]
    raise InputError(
        f"Example {index} is neither an (image, label) pair nor a dict with those two keys."
    )


def _as_array(value: Any, white: float | None, scale: WhiteLevel) -> np.ndarray:
    if isinstance(value, Image.Image):
        if white and is_deep_grey(value):  # It is divided by `white` later, as any array is.
            return white * WhiteLevel(white).levels(value, white_is_zero(value))[None]
        value = to_tensor(as_shown(value, scale, white_is_zero(value)))
    if isinstance(value, torch.Tensor):
        # A target keeps its digits until it is checked. Pixels have none to lose.
        dtype = torch.float64 if value.dim() < 2 else torch.float32
        value = (value.to(dtype) if value.is_floating_point() else value).numpy(force=True)
    # A copy, since a dataset may fill the same buffer again.
    return np.array(value)
