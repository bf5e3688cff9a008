"""Turn a user's table into examples, with everything fitted on its public test rows."""

import hashlib
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...core.errors import InputError, suggest
from ...core.memory import check_memory
from ...data.targets import held_out_fifth
from ...tasks.task import Task
from .cells import Cells, find_column
from .data import TableData
from .dataset import ASSUMED_TASK, TableDataset
from .examples import TableExamples
from .features import OTHER, fit_column
from .inputs import TableInput
from .sources import Source, aligned
from .targets import read_classes, read_numbers, without_full_stops

_INDEX = "Unnamed: 0"
_SUMMARY = re.compile(r"\W*((grand |sub)?totals?|sum|mean|average)\W*", re.IGNORECASE)


def load_table(sources: Sequence[Source], settings: TableDataset, task: Task) -> TableData:
    """From the training rows and perhaps the test rows."""
    train = sources[0]
    roles = _roles(train, settings)
    targets = _targets(train, settings)
    if ignored := [name for name in targets if roles.get(name) == "ignore_columns"]:
        raise InputError(f"The column {ignored[0]!r} is the target, so it cannot be left out.")
    unused = [name for name, role in roles.items() if role == "ignore_columns"]
    unused += [name for name in train.frame if name == _INDEX and name not in (*roles, *targets)]
    cells = _joined(sources, settings, unused, targets)

    target_cells = [cells.pop(name) for name in targets]
    if not cells:
        raise InputError("There is no column of features.")
    if task.has_classes:
        declared = roles.get(targets[0]) == "categorical"
        labels, class_names = read_classes(target_cells, declared, task is not ASSUMED_TASK)
    else:
        labels, class_names = read_numbers(target_cells), targets
    is_whole = len(sources) == 1
    public = held_out_fifth(labels) if is_whole else np.arange(len(labels)) >= len(train.frame)

    columns = [fit_column(own, public, roles.get(name)) for name, own in cells.items()]
    inputs = TableInput(sum(column.width for column in columns), columns=columns)
    rows, facts = _encoded(inputs, cells, public)
    facts |= {
        "targets": targets,
        "unused": unused,
        "unused_sha256": frame_digest(train.frame[unused]),
    }
    if task.has_classes:
        check_classes(target_cells[0], labels, public, is_whole)
        class_names = _spelt_out(class_names, train.class_names)
        private = [class_names[label] for label in np.setdiff1d(labels, labels[public])]
        facts |= {"classes": class_names, "classes_from_private_rows": private}
    for caveat in _caveats(facts, roles):
        warnings.warn(caveat, stacklevel=1)

    private_rows, public_rows = (
        TableExamples(torch.from_numpy(rows[part]), torch.from_numpy(labels[part]), inputs)
        for part in (~public, public)
    )
    names = list(train.frame.columns)
    listed = [names[find_column(names, wanted, "")] for wanted in settings.categorical]
    column = partial(own_values, train.frame[~public[: len(train.frame)]], train.decimal, listed)
    held_out = public if is_whole else None
    return TableData(private_rows, public_rows, class_names, column, facts, held_out)


def _roles(table: Source, settings: TableDataset) -> dict[str, str]:
    """The setting that lists each column, where one does."""
    names = list(table.frame.columns)
    roles: dict[str, str] = {}
    for setting in ("numeric", "categorical", "ignore_columns"):
        for wanted in getattr(settings, setting):
            name = names[find_column(names, wanted, f"dataset.{setting}")]
            if roles.get(name) == "numeric" and setting == "categorical":
                raise InputError(f"The column {name!r} is listed as numeric and as categorical.")
            roles[name] = setting
    return roles


def _targets(table: Source, settings: TableDataset) -> list[str]:
    names = list(table.frame.columns)
    is_unplaced = any(not (_is_position(name) or name in names) for name in settings.target)
    if not table.is_named and (is_unplaced or not (settings.target or table.targets)):
        raise InputError(
            "No header names the target. Set dataset.target to its position, such as -1 for the "
            "last column, or name the columns in dataset.columns."
        )
    chosen = [names[find_column(names, wanted, "dataset.target")] for wanted in settings.target]
    if len(set(chosen)) < len(chosen):
        raise InputError("dataset.target names a column twice.")
    if not (chosen or table.targets):
        raise InputError(f"Set dataset.target to the column to predict. {suggest('', names)}")
    return chosen or list(table.targets)


def _is_position(wanted: str | int) -> bool:
    return str(wanted).lstrip("-").isdigit()


def _joined(
    sources: Sequence[Source], settings: TableDataset, unused: list[str], targets: list[str]
) -> dict[str, Cells]:
    """The training rows and then any test rows, of each column that is used."""
    train, *tests = sources
    frames = [train.frame, *(aligned(test, train, unused) for test in tests)]
    if not all(map(len, frames)):
        raise InputError("The training rows, or the test rows, are empty.")
    marks = {source.decimal for source in sources} - {None}
    decimal = marks.pop() if marks else None
    for frame in frames:
        refuse_summary_row(frame)
    index = frames[0].index.append([f.index.map("{} of the test rows".format) for f in frames[1:]])
    cells = {}
    for name in train.frame.columns.difference(unused, sort=False):
        parts = [without_full_stops(f[name]) if name in targets else f[name] for f in frames]
        if decimal == "," and len({part.dtype.kind in "iuf" for part in parts}) > 1:
            # Joined with text, numbers are read again, and so must have its mark.
            parts = [p.map(str).str.replace(".", ",") if p.dtype.kind == "f" else p for p in parts]
        values = pd.concat(parts).set_axis(index)
        cells[name] = Cells(name, values, decimal, settings.missing)
    return cells


def refuse_summary_row(frame: pd.DataFrame) -> None:
    for name, value in frame.iloc[-1].items():
        if (
            isinstance(value, str)
            and _SUMMARY.fullmatch(value)
            and frame[name].eq(value).sum() == 1
        ):
            raise InputError(
                f"Row {frame.index[-1]}, {value!r}, looks like a summary of the others. Remove it "
                "or, if it is an example, move it up."
            )


def _encoded(
    inputs: TableInput, cells: Mapping[str, Cells], public: np.ndarray
) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows as the model takes them, and counts of the cells that they do not keep."""
    shape = len(public), inputs.num_features
    what = f"{shape[0]:,} rows of {shape[1]:,} features"
    check_memory(12 * shape[0] * shape[1], what, "Leave out columns that have many categories.")
    rows = np.empty(shape, np.float32)
    unseen, filled = {}, {}
    for column, span in inputs.spans():
        own = cells[column.name]
        rows[:, span] = column.encode(own.categories if column.categories else own.numbers)
        if column.categories and (count := int(rows[:, span.stop - 1].sum())):
            unseen[column.name] = count
        if not column.categories and (count := int(own.is_missing.sum())):
            filled[column.name] = count
    return rows, {"unseen_categories": unseen, "missing_numbers": filled}


def check_classes(cells: Cells, labels: np.ndarray, public: np.ndarray, is_whole: bool) -> None:
    if labels.max() == 0:
        raise InputError(f"It takes two classes to classify, and {cells.name!r} has one.")
    if not is_whole and (new := ~np.isin(labels, labels[~public])).any():
        raise cells.error(new, f"no training row has the class {cells.texts[new][0]!r}.")


def _spelt_out(classes: list[str], names: Sequence[str] | None) -> list[str]:
    """Class numbers as the names that their file lists for them."""
    if not names or not all(name.isdigit() for name in classes):
        return classes
    if int(classes[-1]) >= len(names):
        raise InputError(f"There is a label {classes[-1]}, but only {len(names)} class names.")
    return [names[int(name)] for name in classes]


def _caveats(facts: Mapping[str, Any], roles: Mapping[str, str]) -> Iterator[str]:
    if _INDEX in facts["unused"] and _INDEX not in roles:
        yield "The table's first column has no name. It is left out, as a saved index."
    if unseen := facts["unseen_categories"]:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in unseen.items())
        yield f"Categories that no test row has are read as {OTHER!r}: {counts}."
    if private := facts.get("classes_from_private_rows"):
        yield private_classes(private)


def private_classes(private: Sequence[str]) -> str:
    return (
        f"No test row has {len(private):,} of the classes, such as {private[0]!r}. The model "
        "has an output for each, so it shows that they exist, and no epsilon covers that."
    )


def own_values(
    frame: pd.DataFrame, decimal: str | None, declared: Collection[str], wanted: str
) -> np.ndarray:
    """Numbers if all are, so that they sort by size, and otherwise strings.

    Args:
        declared: The categorical columns, in which values that are spelt almost alike differ.
    """
    names = list(frame.columns)
    name = names[find_column(names, wanted, "partition.column")]
    cells = Cells(name, frame[name], decimal)
    if (empty := cells.texts == "").any():
        raise cells.error(empty, "the partition needs a value here. Fill it in, or remove the row.")
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in pd.unique(cells.texts)):
        return cells.texts.astype(np.int64)
    if frame[name].dtype.kind == "f":
        return cells.numbers
    if name not in declared:
        cells.check_spellings()
    return cells.texts


def frame_digest(frame: pd.DataFrame) -> str:
    hashes = pd.util.hash_pandas_object(frame.astype(str), index=False) if frame.size else []
    return hashlib.sha256(np.asarray(hashes).tobytes()).hexdigest()
