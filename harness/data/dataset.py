"""What a dataset gives a federation."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..core.errors import InputError
from ..core.randomness import torch_stream
from ..core.registry import Component, Registry, SettingError
from ..modalities.examples import Examples
from ..modalities.inputs import Inputs
from ..models.architecture import Architecture
from ..tasks.task import Task, is_labelled
from .candidate_pool import CandidatePool

SPLIT_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}


class LoadedData(ABC):
    """A dataset in memory: rows to share out among clients, and a test set that is public.

    `Dataset.load` returns one. For images, use `ImageData`. Subclass this only for a new kind of
    data. A partition reads `row_labels`, and for a table also `column`.
    """

    class_names: Sequence[str]
    credit: str
    test_is_public: ClassVar[bool] = True
    """Whether the test examples are free of anything that a client holds."""
    held_out: np.ndarray | None = None
    """Where the user gave one set of rows, this marks those that became the test set."""
    caveats: Sequence[str] = ()
    """Sentences on what reading it left out or assumed, which a run shows and keeps."""

    @property
    @abstractmethod
    def inputs(self) -> Inputs:
        """What the model takes, such as an `ImageInput`."""

    @property
    @abstractmethod
    def row_labels(self) -> Tensor:
        """The label of each row that a partition shares out."""

    @abstractmethod
    def shard(self, rows: Tensor) -> Examples:
        """What a client that holds `rows` can train on."""

    def output_size(self, task: Task) -> int:
        """How many numbers a model gives for an example. Raises if the targets do not suit."""
        return task.output_size(self.row_labels, list(self.class_names))

    def part_of_shard(self, rows: np.ndarray, positions: Tensor) -> Examples:
        """The examples at `positions` of the client that holds `rows`."""
        return self.shard(torch.from_numpy(rows)).subset(positions)

    @abstractmethod
    def test_examples(self) -> Examples:
        """The examples that the server scores the global model on."""

    @abstractmethod
    def public_knowledge(self) -> Params:
        """What an attacker with no update knows, for the scorer's baseline."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content."""

    def draw_victims(self, count: int, size: int, seed: int) -> tuple[list[Examples], Params]:
        """For `invert`: `count` clients of `size` examples, and public knowledge beside them."""
        rows = is_labelled(self.row_labels).nonzero()[:, 0]
        chosen = rows[victim_rows(len(rows), count, size, seed, f"training {self.inputs.noun}s")]
        return [self.shard(own) for own in chosen], self.public_knowledge()

    def scored_per_client(self, clients: int) -> int:
        """On at most how many of its own examples each of `clients` is scored in the last round."""
        return 256

    def candidate_pool(self) -> CandidatePool:
        """Where a membership trial gets its candidates and public examples."""
        return CandidatePool(self)

    def normalised(self, mean: Sequence[float] | None, std: Sequence[float] | None) -> "LoadedData":
        """The same data, for a model that was trained with this normalisation."""
        raise SettingError("mean" if mean else "std", "this applies only to images.")

    def column(self, name: str) -> np.ndarray:
        """A value for each row that a partition shares out, such as where it was collected."""
        raise InputError(f"partition: this dataset has no column {name!r}, since it is no table.")

    def partition_facts(self, shards: Sequence[np.ndarray]) -> dict[str, Any]:
        """JSON values on what is lost or shared when clients hold these rows."""
        return {}


def victim_rows(available: int, count: int, size: int, seed: int, what: str) -> Tensor:
    """Distinct numbers below `available`: `size` for each of `count` victims."""
    if count * size > available:
        raise InputError(
            f"victims: they need {count * size} {what}, and there are {available}. "
            "Lower --victims or --examples."
        )
    order = torch.randperm(available, generator=torch_stream(seed, "victims"))
    return order[: count * size].view(count, size)


def digest_of(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(np.ascontiguousarray(tensor.numpy()).data)
    return digest.hexdigest()


class Dataset(Component):
    """The base class of datasets. It says where the data is and how to read it.

    A subclass writes `load`, which returns a `LoadedData` such as
    `ImageData.split(images, labels, names)`, and is registered in `DATASETS`. To have it claim a
    file suffix or a type of object, override the class method `recognise`.

    Data is held in memory. Images of your own may take up to 8 GiB as read. A run stores only the
    name of the type of a dataset that was passed as an object, so pass it again to resume.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of a federation that suit this data. The user's own are laid over them."""
    victim_defaults: ClassVar[Mapping[str, Any]] = {}
    """Those of `invert`, beside the model that `defaults` names."""
    breadth: ClassVar[int] = 0
    """How much `recognise` accepts. Narrower datasets are asked first, and of equals the latest."""

    @abstractmethod
    def load(self, root: Path) -> LoadedData:
        """Read the data. `root` is the folder for downloads and for relative paths."""

    def load_for(self, root: Path, task: Task) -> LoadedData:
        """Override this where the task decides whether targets are read as classes or numbers."""
        return self.load(root)

    def defaults_for(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Override this where `defaults` depend on the settings that the user has `given`."""
        return self.defaults

    def for_model(self, model: Architecture) -> "Dataset":
        """The same data, prepared as `model` needs it, such as by its tokenizer."""
        return self

    def without_feature(self, column: str) -> "Dataset":
        """The same data, with a column that partitions can read and that the model does not get."""
        return self

    def with_client_folders(self, layout: str) -> "Dataset":
        """The same data, read from clients' folders, whose names are the column "folder"."""
        raise InputError("partition: 'folder' needs a folder of images, and this dataset is none.")

    @classmethod
    def recognise(cls, value: Any) -> "Dataset | None":
        """This dataset, if `value` is a path or an object that it reads. Otherwise None."""
        return None

    @classmethod
    def claim(cls, table: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Its settings, if those in `table` show that it is meant, and not a kindred one."""
        return None


def data_root(chosen: Path | str | None = None) -> Path:
    """`chosen`, else `$METAMONKEY_DATA`, else `./data`."""
    return Path(chosen or os.environ.get("METAMONKEY_DATA") or "data").expanduser().resolve()


def _recognise(value: Any) -> Dataset | None:
    names = list(DATASETS)[::-1]
    names.sort(key=lambda name: DATASETS[name].breadth)
    return next(filter(None, (DATASETS[name].recognise(value) for name in names)), None)


DATASETS: Registry[Dataset] = Registry(
    "dataset", Dataset, _recognise, built_in="harness.modalities.built_in_datasets"
)
"""The datasets, by the names that the setting `dataset` takes."""
