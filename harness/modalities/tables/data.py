"""A table in memory."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ...data.dataset import LoadedData, digest_of
from .examples import TableExamples, table_knowledge
from .inputs import TableInput


@dataclass(frozen=True, eq=False)
class TableData(LoadedData):
    """Its `class_names` are the classes or, where targets are numbers, the target columns.

    Attributes:
        own_values: Gives a column of the training rows as the user's table has it.
        facts: JSON values on how the table was read.
    """

    train: TableExamples
    test: TableExamples
    class_names: Sequence[str]
    own_values: Callable[[str], np.ndarray]
    facts: Mapping[str, Any]
    held_out: np.ndarray | None = None
    credit: str = ""

    @property
    def inputs(self) -> TableInput:
        return self.train.inputs

    @property
    def row_labels(self) -> Tensor:
        return self.train.labels

    def shard(self, rows: Tensor) -> TableExamples:
        return self.train.subset(rows)

    def part_of_shard(self, rows: np.ndarray, positions: Tensor) -> TableExamples:
        return self.shard(torch.from_numpy(rows[positions.numpy()]))

    def test_examples(self) -> TableExamples:
        return self.test

    def public_knowledge(self) -> Params:
        known, labels = table_knowledge(self.test), self.test.labels
        if not labels.is_floating_point():
            known["class_shares"] = labels.bincount(minlength=len(self.class_names)) / len(labels)
        return known

    def column(self, name: str) -> np.ndarray:
        return self.own_values(name)

    def partition_facts(self, shards: Sequence[np.ndarray]) -> dict[str, Any]:
        columns = [column.model_dump(mode="json") for column in self.inputs.columns]
        return {"table": {**self.facts, "columns": columns}}

    def digest(self) -> str:
        tensors = digest_of(self.train.rows, self.train.labels, self.test.rows, self.test.labels)
        # Scaled rows do not show a change of units, nor one of a column that names the clients.
        described = f"{tensors}{self.inputs.model_dump_json()}{self.facts['unused_sha256']}"
        return hashlib.sha256(described.encode()).hexdigest()
