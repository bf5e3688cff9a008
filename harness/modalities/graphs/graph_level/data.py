"""A set of graphs in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from meta import Params

from ....data.candidate_pool import CandidatePool
from ....data.dataset import LoadedData, digest_of
from ...examples import Examples
from .examples import GraphBatchExamples
from .inputs import GraphBatchInput


@dataclass(frozen=True, eq=False)
class GraphSetData(LoadedData):
    """Its rows are the training graphs."""

    train: GraphBatchExamples
    test: GraphBatchExamples
    class_names: Sequence[str]
    held_out: np.ndarray | None = None
    credit: str = ""

    @property
    def inputs(self) -> GraphBatchInput:
        return self.train.inputs

    @property
    def row_labels(self) -> Tensor:
        return self.train.labels

    def shard(self, rows: Tensor) -> GraphBatchExamples:
        return self.train.subset(rows)

    def test_examples(self) -> GraphBatchExamples:
        return self.test

    def public_knowledge(self) -> Params:
        return {"mean_features": self.test.batch()[0].x.mean(0)}

    def candidate_pool(self) -> CandidatePool:
        return _GraphPool(self)

    def digest(self) -> str:
        graphs = *self.train.graphs, *self.test.graphs
        tensors = (graph[key] for graph in graphs for key in sorted(graph.keys()))
        return digest_of(self.train.labels, self.test.labels, *tensors)


class _GraphPool(CandidatePool):
    def stored(self, examples: Examples) -> Params:
        edges = examples.batch()[0].edge_attr
        return examples.truth() | ({} if edges is None else {"edge_attr": edges})
