"""A table of running text, parts of which are marked."""

from collections.abc import Sequence
from dataclasses import dataclass

IN_PLACE, ELSEWHERE = "in-place", "elsewhere"


@dataclass(frozen=True)
class Span:
    """Plain text, which the page escapes."""

    text: str
    mark: str = ""


@dataclass(frozen=True)
class Passage:
    """One cell, which is as high as `rows`. The spans of a list are set apart."""

    spans: list[Span]
    rows: int = 1
    is_list: bool = False


@dataclass(frozen=True)
class Passages:
    title: str
    header: list[str]
    passages: list[list[Passage]]
    notes: Sequence[str] = ()
