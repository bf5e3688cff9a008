"""Texts in memory."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ...data.dataset import LoadedData, digest_of
from ...tasks.task import Task
from .candidates import TextPool
from .examples import TextExamples, text_knowledge
from .inputs import TextInput


@dataclass(frozen=True, eq=False)
class TextData(LoadedData):
    """Its `class_names` are the classes or, where targets are numbers, the target columns.

    Attributes:
        own_values: Gives a column of the training rows as the user's table has it.
        facts: JSON values on how the texts were read.
        others_digest: A hash of the columns that only a partition reads.
    """

    train: TextExamples
    test: TextExamples
    class_names: Sequence[str]
    own_values: Callable[[str], np.ndarray]
    facts: Mapping[str, Any]
    others_digest: str
    held_out: np.ndarray | None = None
    caveats: Sequence[str] = ()
    credit: str = ""

    @property
    def inputs(self) -> TextInput:
        return self.train.inputs

    @property
    def row_labels(self) -> Tensor:
        return self.train.labels

    def output_size(self, task: Task) -> int:
        size = super().output_size(task)
        return max(size, self.inputs.vocabulary or 0) if task.per_token else size

    def shard(self, rows: Tensor) -> TextExamples:
        return self.train.subset(rows)

    def part_of_shard(self, rows: np.ndarray, positions: Tensor) -> TextExamples:
        return self.shard(torch.from_numpy(rows[positions.numpy()]))

    def test_examples(self) -> TextExamples:
        return self.test

    def public_knowledge(self) -> Params:
        known, labels = text_knowledge(self.test), self.test.labels
        if labels.dim() == 1 and not labels.is_floating_point():
            known["class_shares"] = labels.bincount(minlength=len(self.class_names)) / len(labels)
        return known

    def candidate_pool(self) -> TextPool:
        return TextPool(self)

    def scored_per_client(self, clients: int) -> int:
        """Fewer than usual, or a language model would take longer to score than to train."""
        return min(max(512 // clients, 8), super().scored_per_client(clients))

    def column(self, name: str) -> np.ndarray:
        return self.own_values(name)

    def partition_facts(self, shards: Sequence[np.ndarray]) -> dict[str, Any]:
        return {"text": dict(self.facts)}

    def digest(self) -> str:
        train, test = self.train, self.test
        tensors = digest_of(train.tokens, train.labels, test.tokens, test.labels)
        return hashlib.sha256(f"{tensors}{self.others_digest}".encode()).hexdigest()
