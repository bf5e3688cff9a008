"""What a dataset gives a federation."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..errors import InputError
from ..inputs import ImageInput, Inputs
from ..registry import Component, Registry
from ..tasks.task import Task
from ..training.examples import Examples, ImageExamples

MAX_POOL_IMAGES = 500
MAX_POOL_BYTES = 8 * 2**20
SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}


class LoadedData(ABC):
    """A dataset in memory: rows to share out among clients, and a test set that is public."""

    class_names: Sequence[str]
    credit: str
    test_is_public: ClassVar[bool] = True
    """Whether the test examples are free of anything that a client holds."""

    @property
    @abstractmethod
    def inputs(self) -> Inputs: ...

    @property
    @abstractmethod
    def row_labels(self) -> Tensor:
        """The label of each row that a partition shares out."""

    @abstractmethod
    def shard(self, rows: Tensor) -> Examples:
        """What a client that holds `rows` can train on."""

    def part_of_shard(self, rows: np.ndarray, positions: Tensor) -> Examples:
        """The examples at `positions` of the client that holds `rows`."""
        return self.shard(torch.from_numpy(rows)).subset(positions)

    @abstractmethod
    def test_examples(self) -> Examples: ...

    @abstractmethod
    def public_knowledge(self) -> Params:
        """What an attacker with no update knows, for the scorer's baseline."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content."""

    def partition_facts(self, shards: Sequence[np.ndarray]) -> dict[str, Any]:
        """JSON values on what is lost or shared when clients hold these rows."""
        return {}


@dataclass(frozen=True, eq=False)
class ImageData(LoadedData):
    train: ImageExamples
    test: ImageExamples
    class_names: Sequence[str]
    credit: str = ""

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
        """From one set: every fifth example of each class becomes a test example."""
        held_out = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            held_out[(labels == label).nonzero()[4::5]] = True
        if not held_out.any():
            raise InputError("No class has five examples, so none can be set aside for testing.")
        train, test = ((images[rows], labels[rows]) for rows in (~held_out, held_out))
        return cls.of(train, test, class_names, credit, inputs)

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

    def digest(self) -> str:
        return digest_of(self.train.images, self.train.labels, self.test.images, self.test.labels)


def image_knowledge(public: ImageExamples) -> Params:
    """The mean of public images, and a pool of them that is small enough for every truth file."""
    fitting = MAX_POOL_BYTES // public.images[0].nbytes
    size = min(len(public), MAX_POOL_IMAGES, fitting)
    rows = torch.arange(size) * len(public) // max(size, 1)
    return {"mean_image": public.mean_image(), "pool": public.images[rows]}


def digest_of(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(np.ascontiguousarray(tensor.numpy()).data)
    return digest.hexdigest()


class Dataset(Component):
    """Says where data is and how to read it."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of a federation that suit this data. The user's own are laid over them."""

    @abstractmethod
    def load(self, root: Path) -> LoadedData:
        """Read the data. `root` is the folder for downloads and for relative paths."""

    def load_for(self, root: Path, task: Task) -> LoadedData:
        """Override this where the task decides whether targets are read as classes or numbers."""
        return self.load(root)

    @classmethod
    def recognise(cls, value: Any) -> "Dataset | None":
        """This dataset, if `value` is a path or an object that it reads.

        Datasets are asked from the last registered to the first, and image folders after all.
        """
        return None


def data_root(chosen: Path | str | None = None) -> Path:
    """`chosen`, else `$METAMONKEY_DATA`, else `./data`."""
    return Path(chosen or os.environ.get("METAMONKEY_DATA") or "data").expanduser().resolve()


def _recognise(value: Any) -> Dataset | None:
    latest_first = list(DATASETS)[::-1]
    names = sorted(latest_first, key=lambda name: name == "folder")
    return next(filter(None, (DATASETS[name].recognise(value) for name in names)), None)


DATASETS: Registry[Dataset] = Registry("dataset", Dataset, _recognise)
