"""Class numbers from labels as files spell them."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from ....core.cell_text import MISSING, whole_number
from ....core.errors import InputError
from ....tasks.task import IGNORED

_UNLABELLED = MISSING | {"-1", str(IGNORED)}
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(?:e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def class_numbers(texts: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Each label's number or `IGNORED`, and the sorted names of the classes."""
    spelling = {text: _spelling(text) for text in dict.fromkeys(texts)}
    names: dict[str, str] = {}
    for name in spelling.values():
        if name.lower() not in _UNLABELLED and names.setdefault(_loose(name), name) != name:
            raise InputError(
                f"The labels {names[_loose(name)]!r} and {name!r} differ only in case, spacing or "
                "a full stop. Spell each class one way."
            )
    ordered = sorted(names.values(), key=lambda name: (whole_number(name) or 0, name))
    number = {name: index for index, name in enumerate(ordered)}
    labels = [number.get(spelling[text], IGNORED) for text in texts]
    return np.array(labels, dtype=np.int64), ordered


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def _spelling(text: str) -> str:
    if (number := whole_number(text)) is not None:
        return str(number)
    if not _FRACTION.fullmatch(text):
        return text
    value = float(text.replace(",", "."))
    if not value.is_integer():
        raise InputError(f"The label {text!r} is a fraction, and a label must name a class.")
    return str(int(value))
