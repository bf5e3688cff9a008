"""Rows of a table, and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from meta import Params
from meta.params import Batch

from ..examples import Examples, Index
from .inputs import TableInput

MAX_POOL_ROWS = 2000
MAX_POOL_BYTES = 2 * 2**20


@dataclass(frozen=True, eq=False)
class TableExamples(Examples):
    """Rows of a table and their targets, as `LocalTraining` and attacks take them.

    Attributes:
        rows: The features as the model takes them, of the shape [count, features].
        labels: The target of each row.
        inputs: What the features stand for.
    """

    rows: Tensor
    labels: Tensor
    inputs: TableInput

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        rows = torch.cat([part.rows for part in parts])
        return cls(rows, torch.cat([part.labels for part in parts]), parts[0].inputs)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, index: Index) -> "TableExamples":
        return TableExamples(self.rows[index], self.labels[index], self.inputs)

    def batch(self, index: Index = slice(None)) -> Batch:
        return self.rows[index], self.labels[index]

    def to(self, device: torch.device) -> "TableExamples":
        return TableExamples(self.rows.to(device), self.labels.to(device), self.inputs)

    def description(self) -> TableInput:
        return self.inputs.with_count(len(self))

    def truth(self) -> Params:
        return {"inputs": self.rows, "labels": self.labels}


def table_knowledge(public: TableExamples) -> Params:
    """Each column's commonest public value, and a pool that is small enough for every truth file.

    Of values that are equally common, as in a column with no repeats, it is the middle one.
    """
    commonest = []
    for _, span in public.inputs.spans():
        values, counts = public.rows[:, span].unique(dim=0, return_counts=True)
        tied = values[counts == counts.max()]
        commonest.append(tied[len(tied) // 2])
    size = max(1, min(len(public), MAX_POOL_ROWS, MAX_POOL_BYTES // public.rows[0].nbytes))
    pool = public.rows[torch.arange(size) * len(public) // size]
    return {"commonest_row": torch.cat(commonest), "pool": pool}
