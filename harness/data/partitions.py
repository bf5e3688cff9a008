"""Ways to share a dataset's rows out among clients."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from ..core.errors import InputError
from ..core.registry import Component, Registry
from ..tasks.task import IGNORED
from .dataset import Dataset, LoadedData
from .targets import strata


class Partition(Component):
    """The base class for how a dataset's training rows are shared among clients.

    A subclass writes `split`, and is registered in `PARTITIONS`. It can read each row's label from
    `data.row_labels` and, for a table, any column from `data.column(name)`. The rows that it
    returns are checked: they must be whole numbers in range, and none may be twice in one client.
    If several clients share a row, the run warns that an epsilon covers only one copy of it.
    """

    decides_clients: ClassVar[bool] = False
    """If so, there are as many clients as `split` returns lists, whatever `clients` it is told."""

    @abstractmethod
    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        """The row numbers of each client. All randomness comes from `rng`."""

    def prepared(self, dataset: Dataset) -> Dataset:
        """The dataset, set to be read as this partition needs it."""
        return dataset

    @classmethod
    def recognise(cls, value: Any) -> "Partition | None":
        """This partition, if `value` is a shorthand for it other than its registered name."""
        return None


def _recognise(value: Any) -> Partition | None:
    return next(filter(None, (PARTITIONS[name].recognise(value) for name in PARTITIONS)), None)


PARTITIONS: Registry[Partition] = Registry(
    "partition", Partition, _recognise, built_in="harness.modalities.built_in_datasets"
)
"""The ways to share data among clients, by the names that the setting `partition` takes."""


def share_out(
    partition: Partition, data: LoadedData, clients: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """What `partition.split` returns, checked, as arrays of int64."""
    found = partition.split(data, clients, rng)
    if not isinstance(found, Iterable) or isinstance(found, dict):
        raise InputError(f"partition: split must return a list, not a {type(found).__name__}.")
    count = len(data.row_labels)
    shards = [checked_rows(rows, client, count) for client, rows in enumerate(found)]
    if len(shards) != clients and not partition.decides_clients:
        raise InputError(
            f"partition: it gave rows to {len(shards)} clients, and there are {clients}. If the "
            "number follows from the data, set decides_clients = True in its class."
        )
    sizes = [len(rows) for rows in shards]
    if not any(sizes):
        raise InputError("partition: no client has any rows.")
    # A random draw may leave a client empty, but one that the data names has rows.
    if partition.decides_clients and not all(sizes):
        raise InputError(f"partition: client {sizes.index(0)} has no rows. Leave it out.")
    return shards


def checked_rows(given: Any, client: int, count: int | None = None) -> np.ndarray:
    """One client's rows, each a distinct whole number from 0 and below any `count`."""
    whose = f"partition: client {client}"
    try:
        rows = np.asarray(given)
    except ValueError:  # Lists of unequal lengths.
        rows = np.asarray(None)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InputError(
            f"{whose} must have one list of whole row numbers, and has {rows.dtype} of the shape "
            f"{rows.shape}."
        )
    rows = rows.astype(np.int64)
    if rows.size and rows.min() < 0:
        raise InputError(f"{whose} has the row {rows.min()}, and rows are counted from 0.")
    if rows.size and count is not None and rows.max() >= count:
        raise InputError(f"{whose} has the row {rows.max()}, and the last is {count - 1}.")
    ordered = np.sort(rows)
    if (repeats := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        raise InputError(f"{whose} has the row {repeats[0]} more than once.")
    return rows


def sharing_caveats(shards: list[np.ndarray], data: LoadedData) -> list[str]:
    """Sentences on clients that hold nothing, and on rows that several hold."""
    caveats = []
    if empty := sum(not len(rows) for rows in shards):
        caveats.append(f"The partition gives {empty:,} of the clients no rows. They take no part.")
    shared = int((np.bincount(np.concatenate(shards)) > 1).sum())
    if shared and not data.inputs.coupling:  # Coupled examples get no epsilon of their own.
        caveats.append(
            f"Several clients hold the same rows ({shared:,}). Any epsilon covers one client's "
            "copy of a row, and not all of its copies together."
        )
    return caveats


def rows_by_owner(owners: np.ndarray, clients: int) -> list[np.ndarray]:
    ends = np.bincount(owners, minlength=clients).cumsum()
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


@PARTITIONS.register("iid")
class IID(Partition):
    """Equal shares, drawn at random."""

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        rows = len(data.row_labels)
        if clients > rows:
            raise InputError(f"clients: {clients} clients cannot share {rows} examples.")
        return np.array_split(rng.permutation(rows), clients)


class _ByLabel(Partition):
    """Shares labelled rows out by their labels, and unlabelled ones evenly at random.

    A real number's label is its decile, and each set of several labels counts as one.
    """

    @abstractmethod
    def _owners(self, labels: np.ndarray, clients: int, rng: np.random.Generator) -> np.ndarray:
        """The client of each of `labels`, which come sorted."""

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        labels = strata(data.row_labels.numpy())
        if labels is None:
            raise InputError(
                f"partition: {PARTITIONS.name_of(self)!r} groups rows by their target, and here "
                'that is several numbers. Choose "iid", or a natural partition.'
            )
        rows = rng.permutation(len(labels))
        rows = rows[np.argsort(labels[rows], kind="stable")]
        labelled = labels[rows] != IGNORED
        owners = np.empty(len(labels), dtype=np.int64)
        owners[rows[labelled]] = self._owners(labels[rows[labelled]], clients, rng)
        owners[rows[~labelled]] = np.arange((~labelled).sum()) % clients
        return rows_by_owner(owners, clients)


@PARTITIONS.register("dirichlet")
class Dirichlet(_ByLabel):
    """Each class is shared out in proportions drawn from a symmetric Dirichlet distribution.

    A real-valued target's class is its decile, and in a multilabel task each set of labels is a
    class. Rows of several real targets are refused. A graph's unlabelled nodes are dealt out
    evenly, and every client gets a labelled one.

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

    A shard may straddle classes. Targets that are no classes, and a graph's unlabelled nodes, are
    treated as in `dirichlet`.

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
