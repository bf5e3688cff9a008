"""One column of a user's table, read as numbers or as categories."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ...core.cell_text import LARGEST, MISSING, column_key, number, whole_number, why_no_number
from ...core.errors import InputError, suggest

NO_VALUE = "(missing)"

# Sums of money, percentages, dates and times too: they are no categories, and are refused by name.
_LIKE_A_NUMBER = re.compile(
    r"[-+\N{MINUS SIGN}(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\s]*(e[-+]?\d+)?[%$€£¥)]?|[-+]?inf(inity)?"
    r"|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b.*|\d{4}-\d\d-\d\dT.*|\d{1,2}:\d\d\b.*",
    re.IGNORECASE,
)


def find_column(names: Sequence[str], wanted: str | int, setting: str) -> int:
    """By its name, else by that in any case and spacing, else by its position from 0 or from -1."""
    key = column_key(str(wanted))
    found = [at for at, name in enumerate(names) if name == wanted]
    if isinstance(wanted, str) and not found and not re.fullmatch(r"-\d+", wanted):
        found = [at for at, name in enumerate(names) if key and column_key(name) == key]
    if len(found) > 1:
        raise InputError(f"Two columns are called {wanted!r}. Rename one.")
    if found:
        return found[0]
    position = whole_number(str(wanted))
    if position is not None and -len(names) <= position < len(names):
        return position % len(names)
    where = f" ({setting})" if setting else ""
    raise InputError(f"There is no column {wanted!r}{where}. {suggest(str(wanted), names)}")


@dataclass(frozen=True, eq=False)
class Cells:
    """The values of one column.

    Attributes:
        values: Their index says how messages call each row.
        decimal: The decimal mark of numbers that are text, if anything settles it.
        missing: More spellings of a missing value.
    """

    name: str
    values: pd.Series
    decimal: str | None = None
    missing: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.values)

    def at(self, rows: np.ndarray) -> "Cells":
        return Cells(self.name, self.values.iloc[rows], self.decimal, self.missing)

    def error(self, wrong: np.ndarray, cause: str) -> InputError:
        """About the first of the rows that `wrong` marks."""
        row = self.values.index[int(wrong.argmax())]
        return InputError(f"Row {row}, column {self.name!r}: {cause}")

    @cached_property
    def texts(self) -> np.ndarray:
        """Strings, of which an absent one is empty. 7.0 and 7 are both "7"."""
        return self._each(_text, object)

    @cached_property
    def is_missing(self) -> np.ndarray:
        if self._is_typed:
            codes = [number(text, ".") for text in self.missing]
            return (self.values.isna() | self.values.isin(codes)).to_numpy(bool)
        spellings = MISSING.union(_text(text).lower() for text in self.missing)
        return self._each(lambda value: _text(value).lower() in spellings, bool)

    @property
    def categories(self) -> np.ndarray:
        return np.where(self.is_missing, NO_VALUE, self.texts)

    @cached_property
    def numbers(self) -> np.ndarray:
        """float64, with NaN where a value is missing. Anything else that is no number raises."""
        if self._is_typed:
            values = self.values.to_numpy(np.float64, na_value=np.nan)
        else:
            values = self._each(lambda value: number(_text(value), self.decimal or "."), float)
        if (wrong := ~(abs(values) <= LARGEST) & ~self.is_missing).any():
            text = self.texts[wrong][0]
            cause = why_no_number(text, self.decimal)
            if not _LIKE_A_NUMBER.fullmatch(text):
                cause += (
                    " If its values are categories, list it in dataset.categorical. If this one "
                    "stands for no value, list it in dataset.missing."
                )
            raise self.error(wrong, cause)
        return np.where(self.is_missing, np.nan, values)

    @property
    def holds_numbers(self) -> bool:
        """Whether most of the values that are there look like numbers."""
        if self._is_typed or isinstance(self.values.dtype, pd.CategoricalDtype):
            return self._is_typed
        alike = self._each(lambda value: bool(_LIKE_A_NUMBER.fullmatch(_text(value))), bool)
        return bool(2 * alike[~self.is_missing].sum() > (~self.is_missing).sum())

    def check_spellings(self) -> None:
        """Refuse categories that differ only in case, spacing or a full stop, which may be one."""
        spellings: dict[str, str] = {}
        for text in pd.unique(self.categories):
            key = "".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")
            if (first := spellings.setdefault(key, text)) != text:
                raise self.error(
                    self.texts == text,
                    f"{text!r} is also spelt {first!r}. Spell them alike or, if they differ, list "
                    "the column in dataset.categorical.",
                )

    @property
    def _is_typed(self) -> bool:
        return self.values.dtype.kind in "iuf"

    def _each(self, read: Callable[[Any], Any], dtype: type) -> np.ndarray:
        """`read` of every value, called once for each distinct one."""
        try:
            codes, distinct = pd.factorize(self.values)
        except TypeError:
            raise InputError(
                f"The column {self.name!r} holds lists or the like. List it in "
                "dataset.ignore_columns, or give each of their entries a column."
            ) from None
        return np.array([*map(read, distinct), read("")], dtype)[codes]  # Absent is the code -1.


def _text(value: Any) -> str:
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    # Leading zeros are kept, since codes such as 007 and 07 may differ.
    whole = None if text.isdigit() else whole_number(text.replace(",", ";"))
    return text if whole is None else str(whole)
