"""Names, numbers and missing values as the cells of a table spell them."""

import math
import re
from decimal import Decimal

import numpy as np

MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"])
"""In lower case."""
LARGEST = float(np.finfo(np.float32).max)

_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"([+-]?\d{1,18})(?:[.,]0*)?", re.ASCII)
_SCIENTIFIC = re.compile(r"[+-]?\d(\.\d{1,30})?[eE]\+[01]?\d", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\s]\d{3})+([.,]\d+)?")
_OTHER_MARK = str.maketrans(",.", ".,")


def column_key(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def number(text: str, decimal: str) -> float:
    """NaN unless `text` is a finite number with this decimal mark, or a truth value."""
    text = text.lower().replace("\N{MINUS SIGN}", "-")
    if text in _TRUTH:
        return _TRUTH[text]
    if decimal == ",":
        text = text.translate(_OTHER_MARK)
    value = float(text) if _NUMBER.fullmatch(text) else math.nan
    return value if abs(value) <= LARGEST else math.nan


def whole_number(text: str) -> int | None:
    """7 for "7", "007", "7.0" and "7.000e+00", which programs turn into one another."""
    if match := _WHOLE.fullmatch(text):
        return int(match[1])
    if not _SCIENTIFIC.fullmatch(text):
        return None
    value = Decimal(text)
    # 1.234e+04 has lost its last digit, and may have been any of ten numbers.
    shows_units = len(value.as_tuple().digits) > value.adjusted()
    return int(value) if shows_units and value == int(value) else None


def shows_decimal_comma(text: str) -> bool:
    return "," in text and not (_MAYBE_THOUSANDS.fullmatch(text) or math.isnan(number(text, ",")))


def why_no_number(text: str, decimal: str | None) -> str:
    """The cause and the remedy. `decimal` is None where nothing has settled the mark."""
    if text.lower() in MISSING:
        return f"the value is missing ({text!r}). Fill it in, or remove the row."
    if decimal is None and _MAYBE_THOUSANDS.fullmatch(text):
        return (
            f"{text!r} could be a fraction or thousands. Set dataset.decimal to ',' for "
            "fractions, or save the numbers without thousands separators."
        )
    if _GROUPED.fullmatch(text):
        return f"{text!r} has a thousands separator. Save the numbers without."
    if not math.isnan(number(text, "." if decimal == "," else ",")):
        return f"{text!r} does not use the decimal mark of this file, {decimal or '.'!r}."
    return (
        f"{text!r} is not a plain, finite number. If the column is no feature, list it in "
        "dataset.ignore_columns."
    )
