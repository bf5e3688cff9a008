"""N-way K-shot tasks from the nodes of a graph whose classes are split three ways."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor

from harness.core.registry import SettingError
from harness.data.dataset import DATASETS, Dataset
from harness.modalities.graphs.data import GraphData
from harness.modalities.graphs.datasets.source import GraphDataset
from harness.modalities.graphs.inputs import GraphInput
from meta import MetaLearner
from meta.params import Batch

from ..neighbourhoods import Neighbourhoods
from ..tasks import SPLITS, TASK_SOURCES, Pair, Split, Tasks, TaskShape, TaskSource
from .episodes import ClassTasks, check_enough, held_out_counts, split_classes

if TYPE_CHECKING:
    from torch_geometric.data import Data

_HOPS = 2


@TASK_SOURCES.register("graph")
class NodeTasks(TaskSource):
    """The labelled nodes of a graph. Its split of nodes plays no part, since classes are split.

    The classes are split three ways: Cora's seven into three for training and two each for
    validation and testing. PubMed's three are too few. The choice of classes moves accuracy far
    more than a run's intervals suggest, so compare methods over several `split_seed`.

    A task draws `ways` classes, and support and query nodes of each. The model sees the features
    and edges within two hops of those nodes, whatever their class, but only the support labels.
    These tasks need the model `gat`, and cannot be compiled. The tasks of a batch are padded to one
    size and run together under `vmap`. They run one at a time where a node with many neighbours
    would make the padding many times their size, and on a CPU where features are dense and wide.

    A run also reports a fine-tuning baseline. It trains the same network on all labels of the
    training classes, keeps the first layer, and adapts it with a fresh head to the same test tasks
    by the same steps. Under `proto-maml`, that head starts from prototypes too.

    Args:
        graph: Any graph that a federation can take. Its own settings go under it, as in
            `--set dataset.graph.normalise=true`.
        validation_classes: How many are set aside. By default a fifth, and at least `ways`.
        test_classes: Likewise.
        split_seed: Chooses them. The run's seed does not, so that runs can be compared.
        pretraining_epochs: The baseline keeps the best of these on validation tasks. With 0 it
            may stay untrained, as the meta-learner may.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "gat",
        "ways": 2,
        "shots": 5,
        "queries": 10,
        "test_queries": 10,
        "inner_lr": 10.0,
        "iterations": 100,
        "meta_batch": 2,
        "outer_lr": 0.003,
        "evaluate_every": 25,
        "validation_tasks": 50,
        "test_tasks": 200,
        "curve_steps": 1,
    }

    graph: Annotated[Dataset, DATASETS.field()]
    validation_classes: PositiveInt | None = None
    test_classes: PositiveInt | None = None
    split_seed: NonNegativeInt = 0
    pretraining_epochs: tuple[NonNegativeInt, ...] = Field((0, 3, 10, 30, 100), min_length=1)

    @field_validator("graph")
    @classmethod
    def _is_graph(cls, graph: Dataset) -> Dataset:
        if not isinstance(graph, GraphDataset):
            raise ValueError("this dataset is not a graph.")
        if graph.labels != "standard":
            raise SettingError("labels", "it has no effect, since tasks draw on every label.")
        return graph

    def load(self, root: Path, shape: TaskShape) -> Tasks:
        graph, ways = self.graph.load(root), shape.ways or 0
        assert isinstance(graph, GraphData)
        members = {
            name: (graph.labels == label).nonzero()[:, 0]
            for label, name in enumerate(graph.class_names)
        }
        wanted = self.validation_classes, self.test_classes
        counts = held_out_counts("the graph", len(members), ways, *wanted)
        return NodeEpisodes(graph, split_classes(members, *counts, self.split_seed), shape)


class NodeEpisodes(ClassTasks):
    """Draws classes, then different nodes of each for the support and the query set.

    A set's input is the part of the graph that two layers reach from its nodes, without labels.
    """

    def __init__(
        self, graph: GraphData, classes: Mapping[Split, Mapping[str, Tensor]], shape: TaskShape
    ) -> None:
        check_enough(classes, shape, "nodes")
        assert shape.ways is not None
        self._graph, self._classes, self._shape = graph, classes, shape
        self._neighbourhoods = Neighbourhoods(graph.features, graph.edge_index)
        self.input_shape = (graph.features.shape[1],)
        self.outputs = shape.ways

    def sample(
        self, split: Split, count: int, generator: torch.Generator
    ) -> tuple[list[Batch], list[Batch]]:
        support, query = (
            [(self._around(row), labels) for row in nodes]
            for nodes, labels in self._drawn(split, count, generator)
        )
        return support, query

    def stacked(
        self, split: Split, count: int, generator: torch.Generator
    ) -> tuple[Pair, Pair] | None:
        support, query = (
            (self._neighbourhoods.around(nodes), labels.repeat(count, 1))
            for nodes, labels in self._drawn(split, count, generator)
        )
        return None if support[0] is None or query[0] is None else (support, query)

    def training_nodes(self) -> Batch:
        """Every node of the training classes, for supervised training."""
        by_class = list(self._classes["train"].values())
        sizes = torch.tensor([len(nodes) for nodes in by_class])
        return self._around(torch.cat(by_class)), torch.repeat_interleave(sizes)

    def placeholder(self, rows: int) -> "Data":
        data = GraphInput(*self.input_shape).placeholder(rows)
        degree = math.ceil(self._graph.edge_index.shape[1] / len(self._graph.labels))
        data.edge_index, data.nodes = data.edge_index.repeat(1, degree), torch.arange(rows)
        return data

    def rows(self, examples: int) -> int:
        nodes = torch.cat(list(self._classes["train"].values()))
        return len(self._around(nodes[:: max(1, len(nodes) // examples)]).x)

    def digest(self) -> str:
        return self._graph.digest()

    def facts(self, learner: MetaLearner) -> dict[str, Any]:
        names = {split: list(self._classes[split]) for split in SPLITS}
        return {"credit": self._graph.credit, "classes": names}

    def _drawn(self, split: Split, count: int, generator: torch.Generator) -> list[Batch]:
        """For the support and the query sets: a row of nodes for each task, and their labels."""
        members, shots = list(self._classes[split].values()), self._shape.shots
        each = shots + self._shape.queries_in(split)
        drawn = [
            members[at][torch.randperm(len(members[at]), generator=generator)[:each]]
            for _ in range(count)
            for at in torch.randperm(len(members), generator=generator)[: self.outputs].tolist()
        ]
        nodes = torch.stack(drawn).view(count, self.outputs, each)
        return [
            (part.flatten(1), torch.arange(self.outputs).repeat_interleave(part.shape[2]))
            for part in (nodes[:, :, :shots], nodes[:, :, shots:])
        ]

    def _around(self, nodes: Tensor) -> "Data":
        """With `nodes` as their new numbers, and only the edges whose messages reach them."""
        from torch_geometric.data import Data

        sources, targets = edges = self._graph.edge_index.numpy()
        reached = np.zeros(len(self._graph.labels), dtype=bool)
        reached[nodes.numpy()] = True
        for _ in range(_HOPS):
            incoming = reached[targets]
            reached[sources[incoming]] = True
        place = torch.from_numpy(reached.cumsum() - 1)
        features = self._graph.features.index_select(0, torch.from_numpy(np.flatnonzero(reached)))
        edge_index = place[torch.from_numpy(edges[:, incoming])]
        return Data(x=features, edge_index=edge_index, nodes=place[nodes])
