"""A table of text."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Plain text, which each medium escapes for itself."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
