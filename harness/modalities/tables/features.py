"""Decide how each column becomes features, from public rows alone. Private ones can only refuse."""

import re

import numpy as np
import pandas as pd
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from ...core.errors import InputError
from .cells import Cells
from .inputs import Column

OTHER = "(other)"
MAX_CATEGORIES = 100

_FEWEST_TO_JUDGE = 10
_NAME_OF_AN_ID = re.compile(
    r"(?i:(.*[\W_])?(id|uuid)|index|idx|row[\W_]?(id|no|num|number)?|(level_|unnamed: )\d+)"
    r"|.*[a-z](Id|ID)"
)


def fit_column(cells: Cells, public: np.ndarray, kind: str | None) -> Column:
    """`public` marks the rows to fit on. `kind` is the setting that lists the column, if any."""
    known = cells.at(public)
    if known.is_missing.all():
        raise InputError(
            f"The column {cells.name!r} has no value in any test row, and those decide how it is "
            "read. List it in dataset.ignore_columns."
        )
    if kind == "numeric" or (kind is None and known.holds_numbers):
        values = cells.numbers[public]
        if kind is None:
            _refuse_row_numbers(cells)
        scaler = StandardScaler().fit(values[:, None])  # It passes over NaN.
        return Column(
            name=cells.name,
            mean=float(scaler.mean_[0]),
            scale=float(scaler.scale_[0]),
            flags_missing=bool(np.isnan(values).any()),
        )
    if kind is None:
        _refuse_free_text(cells)
        cells.check_spellings()
    (categories,) = OneHotEncoder().fit(known.categories[:, None]).categories_
    return Column(name=cells.name, categories=(*(c for c in categories if c != OTHER), OTHER))


def _refuse_row_numbers(cells: Cells) -> None:
    values = cells.numbers[~cells.is_missing]
    if (values != values.round()).any():
        return
    # A test file may count from the start again, or go on where the other ended.
    counts_up = len(values) >= _FEWEST_TO_JUDGE and (np.diff(values) != 1).sum() <= 1
    distinct = np.unique(values)
    is_shuffled = len(distinct) == len(values) == np.ptp(values) + 1 >= _FEWEST_TO_JUDGE
    if counts_up or is_shuffled or _NAME_OF_AN_ID.fullmatch(cells.name):
        raise InputError(
            f"The column {cells.name!r} looks like row numbers or ids, and would be a feature. "
            "List it in dataset.ignore_columns or, if it is one, in dataset.numeric or "
            "dataset.categorical."
        )


def _refuse_free_text(cells: Cells) -> None:
    texts = cells.texts[~cells.is_missing]
    distinct = len(pd.unique(texts))
    if distinct > MAX_CATEGORIES or (distinct >= _FEWEST_TO_JUDGE and 2 * distinct > len(texts)):
        raise InputError(
            f"The column {cells.name!r} has {distinct:,} different values in {len(texts):,} rows, "
            f"such as {texts[0][:40]!r}, like ids or free text. List it in dataset.ignore_columns "
            "or, for a feature for each value, in dataset.categorical. For a language model to "
            "read it, name it in dataset.text."
        )
