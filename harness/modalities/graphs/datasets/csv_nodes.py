"""What each column of a table of nodes means, and the layouts that leave it in doubt."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....core.cell_text import MISSING, column_key, whole_number
from ....core.errors import InputError, suggest
from ....data.dataset import SPLIT_NAMES
from ....data.table_files import Table, read_table
from ....tasks.task import IGNORED
from .csv_edges import NodeIds
from .labels import class_numbers

# In order of preference. The first column may also have no name, as pandas and R write it.
_ID = ("id", "nodeid", "node", "paperid", "name", "index")
_LABEL = ("label", "class", "y", "target", "category", "subject")
_SPLIT = ("split", "set")
_WEAK_LABEL = ("y", "category", "subject")  # Features have these names just as often.
_ROW_NUMBER = re.compile("|".join([*_ID, r"idx|row(id|no|num|number)?|no|nr|(level|unnamed)\d+|"]))
_SUMMARY = re.compile(r"(grand|sub)?[ _-]?totals?|sum|mean|average|avg|count|all")


@dataclass(frozen=True, eq=False)
class Nodes:
    """As in `RawGraph`. `rows` has the number of each node's row in the file."""

    ids: NodeIds
    rows: np.ndarray
    features: np.ndarray
    labels: np.ndarray
    class_names: list[str]
    splits: dict[str, np.ndarray]


def read_nodes(
    path: Path,
    id_column: str | None,
    label_column: str | None,
    ignore_columns: Sequence[str],
    decimal: str | None,
) -> Nodes:
    label_keys = [column_key(label_column)] if label_column else _LABEL
    table = read_table(path, lambda cells: any(column_key(cell) in label_keys for cell in cells))
    if table.header is None:
        raise InputError(
            "It has no header with a column of labels. Call the columns id and label, or name "
            "yours in dataset.id_column and dataset.label_column."
        )
    if not len(table):
        raise InputError("It has no nodes under its header.")
    columns = _Columns(table)
    for name in ignore_columns:
        columns.take("ignore_columns", name)
    label = columns.take("label_column", label_column, _LABEL)
    ids = NodeIds(table, columns.take("id_column", id_column, _ID, or_unnamed=True))
    if label_column is None:
        columns.check_only_label(label)
    labels, names = class_numbers(table.texts(label)[0].tolist())
    splits = _splits(table, columns)
    return Nodes(ids, table.rows, table.numbers(columns.features(), decimal), labels, names, splits)


class _Columns:
    """The columns of the nodes. Those that get no other role are features."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._names = table.header or []
        self._free = {at: column_key(name) for at, name in enumerate(self._names)}

    def find(self, keys: Sequence[str]) -> int | None:
        """The free column that has the earliest of `keys`. It is then no longer free."""
        for key in keys:
            found = [at for at, free in self._free.items() if free == key]
            if len(found) > 1:
                raise InputError(f"Two columns are called {self._names[found[0]]!r}.")
            if found:
                del self._free[found[0]]
                return found[0]
        return None

    def take(
        self, setting: str, chosen: str | None, usual: Sequence[str] = (), or_unnamed: bool = False
    ) -> int:
        found = self.find(usual if chosen is None else [column_key(chosen)])
        if found is None and chosen is None and or_unnamed and self._row_names():
            found = self._row_names()[0]
            del self._free[found]
        if found is None:
            hint = suggest(chosen or usual[0], [self._names[at] for at in self._free])
            raise InputError(f"It has no column {chosen or usual[0]!r} (dataset.{setting}). {hint}")
        return found

    def check_only_label(self, label: int) -> None:
        """Refuse to choose between two columns that could each be the labels."""
        rivals = [at for at, key in self._free.items() if key in _LABEL]
        if not rivals:
            return
        labels, *others = self._table.texts(label, *rivals)
        classes = len(set(labels))
        names_nodes = classes == len(labels)
        for at, other in zip(rivals, others, strict=True):
            is_copy = classes == len(set(other)) == len(set(zip(labels, other, strict=True)))
            if column_key(self._names[label]) in _WEAK_LABEL or names_nodes or is_copy:
                raise InputError(
                    f"The labels could be the column {self._names[label]!r} or "
                    f"{self._names[at]!r}. Set dataset.label_column to one. The other is then a "
                    "feature, unless you list it in dataset.ignore_columns."
                )

    def features(self) -> list[int]:
        row_names = self._row_names()
        columns = [at for at in self._free if at not in row_names and self._in_use(at)]
        if not columns:
            raise InputError("It has no column of features.")
        if counters := [self._names[at] for at in columns if self._numbers_the_rows(at)]:
            raise InputError(
                f"The column {counters[0]!r} looks like row numbers or ids, and would be a "
                "feature. List it in dataset.ignore_columns or, if it is a feature, rename it."
            )
        return columns

    def _numbers_the_rows(self, at: int) -> bool:
        if not _ROW_NUMBER.fullmatch(self._free[at]):
            return False
        values = set(map(whole_number, self._table.texts(at)[0]))
        return None not in values and len(values) == len(self._table)

    def _in_use(self, at: int) -> bool:
        return bool(self._names[at] or self._table.filled(at).any())

    def _row_names(self) -> list[int]:
        """The index that pandas or R writes first, under no name of its own."""
        first = next(at for at in range(len(self._names)) if self._in_use(at))
        is_index = first in self._free and self._names[first].lower() in ("", "unnamed: 0")
        return [first] if is_index else []


def _splits(table: Table, columns: _Columns) -> dict[str, np.ndarray]:
    masks = {}
    for split, words in SPLIT_NAMES.items():
        if (at := columns.find([word + "mask" for word in words])) is not None:
            masks[split] = table.numbers([at])[:, 0] != 0
    if (at := columns.find(_SPLIT)) is None:
        return masks
    if masks:
        raise InputError("It has both a split column and mask columns. Keep one kind.")
    split_of = {word: split for split, words in SPLIT_NAMES.items() for word in words}
    texts = table.texts(at)[0]
    for row, text in zip(table.rows, texts, strict=True):
        if text.lower() not in split_of and text.lower() not in MISSING:
            raise InputError(f"Row {row}: the split is {text!r}, not train, val or test.")
    chosen = np.array([split_of.get(text.lower(), "") for text in texts])
    return {split: chosen == split for split in SPLIT_NAMES if split in chosen}


def refuse_summary_row(nodes: Nodes, edges: np.ndarray) -> None:
    """A row of totals has no edge. Two of its name, its values and its label give it away."""
    ids, features, labels = list(nodes.ids.numbers), nodes.features, nodes.labels
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    has_no_peers = (labels == IGNORED) | (sizes[classes] == 1)
    totals = features.sum(0, dtype=np.float64)
    has_edge = np.bincount(edges.ravel(), minlength=len(ids)) > 0
    for node in np.flatnonzero(~has_edge).tolist():
        is_named_so = bool(_SUMMARY.fullmatch(ids[node].casefold().strip(" :.*_")))
        if not is_named_so and node != len(ids) - 1:
            continue
        is_sum = np.allclose(2.0 * features[node], totals, rtol=1e-3) and bool(
            (np.count_nonzero(features, axis=0) > 2).any()
        )
        if is_named_so + is_sum + bool(has_no_peers[node]) >= 2:
            raise InputError(
                f"Row {nodes.rows[node]}, {ids[node]!r}, looks like a summary of the other rows, "
                "and no edge names it. Remove it or, if it is a node, give it an edge to itself."
            )
