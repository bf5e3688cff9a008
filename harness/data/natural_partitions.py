"""Partitions that the data brings, and whose number of clients follows from it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from ..core.errors import InputError
from .dataset import Dataset, LoadedData
from .partitions import PARTITIONS, Partition, checked_rows, rows_by_owner


def _by_value(values: np.ndarray) -> list[np.ndarray]:
    names, owners = np.unique(values, return_inverse=True)
    return rows_by_owner(owners, len(names))


@PARTITIONS.register("column")
class ByColumn(Partition):
    """A client for each value of a table's column, in sorted order.

    Leave `clients` out, since a number that differs is refused. The run's `config.json` has the
    real one.

    Args:
        column: The name of the column, such as "hospital".
        as_feature: Whether the model gets that column too.
    """

    decides_clients = True

    column: str
    as_feature: bool = False

    def prepared(self, dataset: Dataset) -> Dataset:
        return dataset if self.as_feature else dataset.without_feature(self.column)

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        return _by_value(data.column(self.column))


@PARTITIONS.register("folder")
class ByFolder(Partition):
    """A client for each sub-folder's name, in sorted order.

    Leave `clients` out. If the dataset has `train/` and `test/`, the clients' folders lie under
    `train/`, and `test/` may do without them.

    Args:
        layout: "client/class" reads `DIR/CLIENT/CLASS/*.png`, and "class/client" reads
            `DIR/CLASS/CLIENT/*.png`.
    """

    decides_clients = True

    layout: Literal["client/class", "class/client"] = "client/class"

    def prepared(self, dataset: Dataset) -> Dataset:
        return dataset.with_client_folders(self.layout)

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        return _by_value(data.column("folder"))


@PARTITIONS.register("rows")
class ListedRows(Partition):
    """A client for each list of row numbers. A bare list of lists stands for this.

    Args:
        rows: They are counted from 0 in your table, arrays or torch dataset as you gave it. If it
            has no test part, a fifth of the rows become the test set, and no client gets those. For
            a built-in dataset or an image folder, they are counted among the training examples.
    """

    decides_clients = True

    rows: tuple[tuple[int, ...], ...]

    @field_validator("rows", mode="before")
    @classmethod
    def _whole_numbers(cls, rows: Any) -> Any:
        if isinstance(rows, str) or not isinstance(rows, Sequence | np.ndarray):
            raise ValueError(f"must be a list of rows for each client, not {rows!r}.")
        return [checked_rows(own, client).tolist() for client, own in enumerate(rows)]

    @classmethod
    def recognise(cls, value: Any) -> "ListedRows | None":
        return cls(rows=value) if isinstance(value, list | tuple | np.ndarray) else None

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        held_out = np.zeros(len(data.row_labels), bool) if data.held_out is None else data.held_out
        place = (~held_out).cumsum() - 1
        shards = []
        for client, own in enumerate(self.rows):
            rows = checked_rows(own, client, len(held_out))
            if len(rows) and held_out[rows].all():
                raise InputError(
                    f"partition: every row of client {client} was set aside for testing. Give it "
                    "more rows, or give the dataset a test set of its own."
                )
            shards.append(place[rows[~held_out[rows]]])
        return shards
