"""The contract of a `Dataset`."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.randomness import borrowed_global_generators
from ..data.dataset import Dataset, LoadedData, data_root
from ..modalities.examples import Examples
from ..modalities.inputs import INPUTS
from ..tasks.task import TASKS, is_labelled
from .promises import alike, check_settings, promise

_ROWS = 64


def check_dataset(dataset: Dataset, task: Any = "classification") -> None:
    """Check that a dataset loads the same each time, and gives what a federation needs.

    `task` is as in a `FederationConfig`. The data is read twice, from the data folder.
    """
    task = TASKS.resolve(task)

    def load(global_seed: int) -> LoadedData:
        with borrowed_global_generators(global_seed):
            return dataset.load_for(data_root(), task)

    data, again = load(1), load(2)
    promise(isinstance(data, LoadedData), "It must return a LoadedData.")
    rows = is_labelled(data.row_labels).nonzero()[:_ROWS, 0].flip(0)
    promise(len(rows), "Some training row must have a target.")
    own, test = data.shard(rows), data.test_examples()
    promise(len(test), "The test set must not be empty.")
    promise(
        data.digest() == again.digest() and _same(own, again.shard(rows)),
        "It must give the same data each time, since the server and each worker read it anew.",
    )
    promise(
        own.labels.equal(data.row_labels[rows]),
        "A shard must have the targets of its rows, in the order given.",
    )
    positions = torch.arange(len(own))[::2].flip(0)
    promise(
        _same(data.part_of_shard(rows.numpy(), positions), own.subset(positions)),
        "part_of_shard must give the same examples as a subset of the shard.",
    )
    for examples in (own, test):
        _check_examples(examples, data)
        if task.has_classes:
            labels = examples.labels
            promise(
                labels.dtype == torch.int64
                and 0 <= labels.min() <= labels.max() < len(data.class_names),
                "Each class must be an int64 from 0 that has a name in class_names.",
            )
    promise(_are_finite(data.public_knowledge()), "Public knowledge must be finite tensors.")
    try:
        json.dumps(data.partition_facts([np.arange(len(data.row_labels))]), allow_nan=False)
    except (TypeError, ValueError):
        raise AssertionError("The partition's facts must be JSON values.") from None


def _check_examples(examples: Examples, data: LoadedData) -> None:
    truth, description = examples.truth(), examples.description()
    promise(truth.keys() >= {"inputs", "labels"}, "The truth must hold inputs and labels.")
    promise(_are_finite(truth), "Inputs and targets must be finite.")
    promise(
        description.with_count(1) == data.inputs.with_count(1),
        "Training and test examples must both fit the dataset's inputs.",
    )
    promise(
        description.known_count in (None, len(examples)),
        "A description that counts its examples must count them right.",
    )
    check_settings(INPUTS, description)


def _same(first: Examples, second: Examples) -> bool:
    return alike(first.truth(), second.truth())


def _are_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(isinstance(t, Tensor) and bool(t.isfinite().all()) for t in tensors.values())
