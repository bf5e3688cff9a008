"""The contract of a `Partition`."""

from typing import Any

import numpy as np

from ..core.errors import InputError
from ..core.randomness import borrowed_global_generators
from ..data.dataset import DATASETS, data_root
from ..data.partitions import PARTITIONS, Partition, share_out
from ..tasks.task import TASKS
from .promises import check_settings, promise


def check_partition(
    partition: Partition,
    dataset: Any = "digits",
    *,
    clients: int = 5,
    task: Any = "classification",
    may_overlap: bool = False,
) -> None:
    """Check that a partition gives valid rows, and depends only on the generator that it is given.

    `dataset`, `clients` and `task` are as in a `FederationConfig`. With `may_overlap`, clients may
    share rows.
    """
    check_settings(PARTITIONS, partition)
    prepared = partition.prepared(DATASETS.resolve(dataset))
    promise(
        partition.prepared(prepared) == prepared,
        "Preparing a dataset twice must be the same as once, since a resumed run does so.",
    )
    data = prepared.load_for(data_root(), TASKS.resolve(task))
    digest = data.digest()

    def shares(global_seed: int) -> list[list[int]]:
        try:
            with borrowed_global_generators(global_seed):
                shards = share_out(partition, data, clients, np.random.default_rng(0))
        except InputError as error:
            raise AssertionError(f"It must give each client valid rows, but {error}") from None
        return [rows.tolist() for rows in shards]

    first = shares(1)
    promise(data.digest() == digest, "It must leave the data as it is.")
    promise(
        first == shares(2),
        "All its randomness must come from rng, since the server and each worker split anew.",
    )
    promise(all(first), "Every client must get a row.")
    rows = [row for own in first for row in own]
    promise(may_overlap or len(set(rows)) == len(rows), "No row may go to two clients.")
