"""Ways to share a dataset's rows out among clients."""

from abc import abstractmethod

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ..core.errors import InputError
from ..core.registry import Component, Registry
from ..tasks.task import IGNORED
from .dataset import LoadedData


class Partition(Component):
    """Gives each client some rows."""

    @abstractmethod
    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The row numbers of each client."""


PARTITIONS: Registry[Partition] = Registry(
    "partition", Partition, built_in="harness.modalities.built_in_datasets"
)


@PARTITIONS.register("iid")
class IID(Partition):
    """Equal shares, drawn at random."""

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = len(data.row_labels)
        if clients > rows:
            raise InputError(f"clients: {clients} clients cannot share {rows} examples.")
        return np.array_split(rng.permutation(rows), clients)


class _ByLabel(Partition):
    """Shares labelled rows out by their labels, and unlabelled ones evenly at random."""

    @abstractmethod
    def _owners(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        """The client of each of `labels`, which come sorted."""

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        labels = data.row_labels.numpy()
        rows = rng.permutation(len(labels))
        rows = rows[np.argsort(labels[rows], kind="stable")]
        labelled = labels[rows] != IGNORED
        owners = np.empty(len(labels), dtype=np.int64)
        owners[rows[labelled]] = self._owners(labels[rows[labelled]], clients, rng)
        owners[rows[~labelled]] = np.arange((~labelled).sum()) % clients
        ends = np.bincount(owners, minlength=clients).cumsum()
        return np.split(np.argsort(owners, kind="stable"), ends[:-1])


@PARTITIONS.register("dirichlet")
class Dirichlet(_ByLabel):
    """Each class is shared out in proportions drawn from a symmetric Dirichlet distribution.

    Args:
        alpha: The smaller, the more clients differ in their labels and sizes.
        min_examples: A client that draws fewer is topped up, at random, from what others can spare.
    """

    alpha: PositiveFloat = 0.5
    min_examples: PositiveInt = 1

    def _owners(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        _check_enough(len(labels), clients, self.min_examples, "min_examples")
        counts = [
            rng.multinomial(size, rng.dirichlet(np.full(clients, self.alpha)))
            for size in np.unique(labels, return_counts=True)[1]
        ]
        owners = np.concatenate([np.arange(clients).repeat(count) for count in counts])

        sizes = np.bincount(owners, minlength=clients)
        by_owner = np.lexsort((rng.random(len(owners)), owners))
        place_in_client = np.arange(len(owners)) - (sizes.cumsum() - sizes).repeat(sizes)
        spare = by_owner[place_in_client >= self.min_examples]
        needy = np.arange(clients).repeat((self.min_examples - sizes).clip(0))
        owners[rng.choice(spare, len(needy), replace=False)] = needy
        return owners


@PARTITIONS.register("shards")
class LabelShards(_ByLabel):
    """Rows are sorted by label and cut into equal shards, which are dealt at random.

    Args:
        per_client: The shards that each client gets. Most shards hold a single class.
    """

    per_client: PositiveInt = 2

    def _owners(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        _check_enough(len(labels), clients, self.per_client, "per_client")
        shards = clients * self.per_client
        shard_owners = rng.permutation(shards) % clients
        return shard_owners[np.arange(len(labels)) * shards // len(labels)]


def _check_enough(examples: int, clients: int, each: int, setting: str) -> None:
    if examples < clients * each:
        why = f" with partition.{setting} = {each}" if each > 1 else ""
        raise InputError(
            f"clients: {clients} clients cannot share {examples} labelled examples{why}."
        )
