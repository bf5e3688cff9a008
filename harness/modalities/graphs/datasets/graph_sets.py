"""Many graphs with a target each: a folder in the TU format, or PyG's objects."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import NonNegativeInt, field_serializer, field_validator, model_validator
from torch import Tensor

from ....core.errors import InputError
from ....core.randomness import numpy_stream
from ....core.registry import SettingError
from ....data.dataset import DATASETS, Dataset, data_root
from ....data.paths import DataPath, locate
from ....data.targets import in_single_precision
from ....tasks.classification import Classification
from ....tasks.task import Task
from ..graph_level.data import GraphSetData
from ..graph_level.examples import GraphBatchExamples
from ..graph_level.inputs import GraphBatchInput
from .tu_files import tu_files

_TEST_EVERY = 5


@DATASETS.register("graphs")
class GraphSet(Dataset):
    """Whole graphs, each with a class or with numbers to predict.

    A folder in the TU format has `NAME_A.txt`, `NAME_graph_indicator.txt` and
    `NAME_graph_labels.txt`, in itself or in its `raw`. For a task without classes,
    `NAME_graph_attributes.txt` holds the targets if it is there. The features of nodes and of edges
    are their `_attributes.txt`, followed by their `_labels.txt` one-hot. Nodes with no features get
    a 1 and the logarithm of one more than their degree. Edges are read as listed, so an undirected
    one needs both directions.

    A target is one whole number for `classification` and `binary`, one or more numbers for
    `regression`, and a row of 0 and 1 for `multilabel`. A missing one is refused. The partition may
    be `iid`, `dirichlet`, `shards` or lists of rows.

    The defaults are the model `pooled-gat`, and 100 rounds of one full-batch SGD step at 0.01,
    under `fedadam` with `eta` 0.02. A model of your own takes one PyG `Batch`. No attack rebuilds
    whole graphs, which says nothing of their privacy.

    Args:
        path: A folder in the TU format.
        train: In place of `path`, a list or dataset of PyG `Data`, with the target in `y`.
        test: More of them. By default, a fifth of the graphs, drawn evenly over the targets.
        split_seed: Draws that fifth.
    """

    breadth = -1  # PyG's datasets are torch datasets too.
    defaults: ClassVar[Mapping[str, Any]] = {
        "model": {"name": "pooled-gat"},
        "rounds": 100,
        # Adam runs on the server, since no one SGD rate suits sums over graphs of every size.
        "training": {"batch_size": None, "optimizer": {"optimizer": "sgd", "learning_rate": 0.01}},
        "strategy": {"name": "fedadam", "eta": 0.02, "tau": 1e-9},
    }

    path: DataPath | None = None
    train: Any = None
    test: Any = None
    split_seed: NonNegativeInt = 0

    @field_validator("train", "test")
    @classmethod
    def _holds_graphs(cls, value: Any) -> Any:
        if value is not None and not _are_graphs(value):
            raise ValueError("this takes a list or dataset of PyG Data, passed from Python.")
        return value

    @field_serializer("train", "test", when_used="json-unless-none")
    def _title(self, graphs: Any) -> str:
        return f"<{len(graphs)} graphs>"

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.train is None):
            raise SettingError("path", "give either a folder in the TU format, or train=[Data].")
        if self.test is not None and self.train is None:
            raise SettingError("test", "this goes with train, not with path.")
        if self.test is not None and self.split_seed:
            raise SettingError("split_seed", "nothing is drawn, since test is given.")
        return self

    @classmethod
    def recognise(cls, value: Any) -> "GraphSet | None":
        if isinstance(value, str | Path) and value:
            with suppress(InputError, OSError):
                if {"graph_indicator", "graph_labels"} & tu_files(
                    locate(Path(value), data_root())
                ).keys():
                    return cls(path=value)
        if isinstance(value, tuple | list) and len(value) == 2 and _are_graphs(value[0]):
            return cls(train=value[0], test=value[1])
        return cls(train=value) if _are_graphs(value) else None

    def load(self, root: Path) -> GraphSetData:
        return self.load_for(root, Classification())

    def load_for(self, root: Path, task: Task) -> GraphSetData:
        # Imported late, so that a run on other data does not wait for PyG and pandas.
        from .graph_objects import checked_graphs
        from .tu_format import read_tu

        if self.path is not None:
            given = read_tu(locate(self.path, root), task.has_classes)
        else:
            given = [*self.train, *(() if self.test is None else self.test)]
        graphs, targets = checked_graphs(given)
        labels, names = _classes(targets) if task.has_classes else (_amounts(targets), [])
        inputs = GraphBatchInput(
            num_features=graphs[0].num_features, num_edge_features=graphs[0].num_edge_features
        )
        examples, is_test = GraphBatchExamples(graphs, labels, inputs), self._test_mask(labels)
        train, test = (examples.subset(mask.nonzero()[:, 0]) for mask in (~is_test, is_test))
        return GraphSetData(train, test, names, is_test.numpy() if self.test is None else None)

    def _test_mask(self, labels: Tensor) -> Tensor:
        if self.test is not None:
            return torch.arange(len(labels)) >= len(self.train)
        if len(labels) < _TEST_EVERY:
            raise InputError(f"dataset: {len(labels)} graphs are too few to set a fifth aside.")
        order = numpy_stream(self.split_seed, "graph split").permutation(len(labels))
        if labels.dim() == 1:
            order = order[np.argsort(labels.numpy()[order], kind="stable")]
        # One of each five neighbours, so that the seed matters where no two targets are equal.
        starts = np.arange(0, len(labels) - _TEST_EVERY + 1, _TEST_EVERY)
        drawn = numpy_stream(self.split_seed, "test graphs").integers(_TEST_EVERY, size=len(starts))
        return torch.from_numpy(np.isin(np.arange(len(labels)), order[starts + drawn]))


def _are_graphs(value: Any) -> bool:
    # Whoever holds PyG's objects has imported it.
    if (pyg := sys.modules.get("torch_geometric.data")) is None:
        return False
    is_sequence = isinstance(value, list | tuple | pyg.Dataset | torch.utils.data.Subset)
    return is_sequence and len(value) > 0 and isinstance(value[0], pyg.Data)


def _amounts(targets: Tensor) -> Tensor:
    return torch.from_numpy(in_single_precision(targets.numpy()))


def _classes(targets: Tensor) -> tuple[Tensor, Sequence[str]]:
    if targets.dim() > 1 or (targets != targets.round()).any():
        raise InputError(
            "dataset: a class is one whole number for each graph, and these targets are not. "
            'Set task = "regression", or "multilabel".'
        )
    values, labels = targets.unique(return_inverse=True)
    if len(values) < 2:
        raise InputError("dataset: it takes two classes to classify, and the graphs have one.")
    return labels, [str(int(value)) for value in values]
