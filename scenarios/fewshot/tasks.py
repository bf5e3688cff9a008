"""What a source of few-shot tasks gives meta-training."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.core.registry import Component, Registry
from harness.core.settings import laid_over
from harness.data.dataset import data_root
from harness.federation.defaults import find_dataset
from harness.modalities.graphs.datasets.source import GraphDataset
from meta import MetaLearner

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

Pair = Sequence[Any]
"""`(inputs, targets)`, each with a leading task dimension. Graphs come as a pair for each task."""


@dataclass(frozen=True)
class TaskShape:
    """Examples for each class, or for the whole task where it has no classes.

    `queries` holds in training, and `test_queries` in validation and testing.
    """

    ways: int | None
    shots: int
    queries: int
    test_queries: int

    def queries_in(self, split: Split) -> int:
        return self.queries if split == "train" else self.test_queries


class Tasks(ABC):
    """A distribution of tasks, in memory."""

    input_shape: tuple[int, ...]
    outputs: int

    @abstractmethod
    def sample(self, split: Split, count: int, generator: torch.Generator) -> tuple[Pair, Pair]:
        """The support and the query sets of `count` tasks, on the CPU."""

    def stacked(
        self, split: Split, count: int, generator: torch.Generator
    ) -> tuple[Pair, Pair] | None:
        """If `sample` gives a pair for each task, this may give the same tasks as one stack."""
        return None

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of one task."""

    @abstractmethod
    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each task's "loss" and, where there are classes, "accuracy"."""

    def placeholder(self, rows: int) -> Any:
        """A model's input of that many rows of zeros."""
        return torch.zeros(rows, *self.input_shape)

    def rows(self, examples: int) -> int:
        """About how many rows the input of a support or query set has."""
        return examples

    def digest(self) -> str | None:
        """A hash of the data, if there is any."""
        return None

    def facts(self, learner: MetaLearner) -> dict[str, Any]:
        """JSON values that this kind of task adds to a run's results."""
        return {}


class TaskSource(Component):
    """Says where tasks come from."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings of a run that suit these tasks. Tasks with classes give "ways"."""

    @abstractmethod
    def load(self, root: Path, shape: TaskShape) -> Tasks:
        """Read the data. `root` is the folder for downloads and for relative paths."""


TASK_SOURCES: Registry[TaskSource] = Registry("few-shot dataset", TaskSource)


def task_table(value: Any, data: Any) -> Any:
    """What `TASK_SOURCES` resolves, from a dataset that may also be a graph or a folder.

    A relative path may lie in the run's `data` folder.
    """
    table = dict(value) if isinstance(value, Mapping) else {"name": value}
    name = table.get("name")
    if isinstance(name, GraphDataset):
        return {**table, "name": "graph", "graph": name}
    if isinstance(name, str) and name in TASK_SOURCES:
        if "graph" in table:
            with suppress(InputError):  # The field's own validator raises it again, under its key.
                table["graph"] = find_dataset(table["graph"], data)
        return table
    if not isinstance(name, str | Path):
        return value
    with suppress(InputError):
        if isinstance(find_dataset(name, data), GraphDataset):
            graph = laid_over({"name": str(name)}, table.get("graph", {}))
            return task_table({**table, "name": "graph", "graph": graph}, data)
    path, root = Path(name), data_root(data if isinstance(data, str | Path) else None)
    # A bare word that names no folder is more likely a misspelt dataset.
    if name and (path.name != name or path.is_dir() or (root / path).is_dir()):
        return {**table, "name": "folder", "path": name}
    return value
