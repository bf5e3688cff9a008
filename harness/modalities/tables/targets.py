"""Read a table's target columns as classes or as numbers, as the task asks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...core.cell_text import whole_number
from ...core.errors import InputError
from ...data.targets import in_single_precision
from ...tasks.classification import MAX_ASSUMED_CLASSES
from .cells import Cells


def read_numbers(columns: Sequence[Cells]) -> np.ndarray:
    """float32, of shape (rows,) for one column and (rows, columns) for several."""
    for cells in columns:
        _refuse_missing(cells)
    values = in_single_precision(np.column_stack([cells.numbers for cells in columns]))
    return values[:, 0] if len(columns) == 1 else values


def read_classes(
    columns: Sequence[Cells], declared: bool, task_is_named: bool
) -> tuple[np.ndarray, list[str]]:
    """Each row's class number, and the classes in order.

    Args:
        declared: The user listed the target as categorical, so no value is in doubt.
    """
    if len(columns) > 1:
        raise InputError(
            f"There are {len(columns)} target columns, and this task takes one class for each "
            'row. Set task = "multilabel" or "regression".'
        )
    (cells,) = columns
    _refuse_missing(cells)
    if not declared:
        _refuse_doubtful(cells, task_is_named)
    return _in_order(cells.texts)


def _in_order(texts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each text's place among the distinct ones, and those: whole numbers by size, then words."""
    codes, distinct = pd.factorize(texts)
    names = sorted(distinct, key=lambda t: (whole_number(t) is None, whole_number(t) or 0, t))
    return pd.Index(names).get_indexer(distinct)[codes].astype(np.int64), names


def without_full_stops(labels: pd.Series) -> pd.Series:
    """Files in the format of C4.5, such as UCI's, end every row with one."""
    has_them = pd.api.types.is_string_dtype(labels) and labels.str.endswith(".").all()
    return labels.str.removesuffix(".") if has_them else labels


def _refuse_missing(cells: Cells) -> None:
    if cells.is_missing.any():
        raise cells.error(cells.is_missing, "the target is missing. Fill it in, or remove the row.")


def _refuse_doubtful(cells: Cells, task_is_named: bool) -> None:
    count = len(pd.unique(cells.texts))
    if not cells.holds_numbers:
        cells.check_spellings()
    elif (fractional := cells.numbers != cells.numbers.round()).any():
        raise cells.error(
            fractional,
            f"the target {cells.texts[fractional][0]} is a fraction, and this task takes classes. "
            'Set task = "regression" or, if each value is a class, list the column in '
            "dataset.categorical.",
        )
    if count > MAX_ASSUMED_CLASSES and not task_is_named:
        raise InputError(
            f"The target {cells.name!r} has {count:,} different values. If they are amounts, set "
            'task = "regression". If they are classes, set task = "classification".'
        )
