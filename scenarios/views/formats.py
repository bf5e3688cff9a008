"""Numbers and names as tables show them, in the terminal and on a page."""

import math
import unicodedata
from typing import Any

MISSING = "n/a"

_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"


def visible(text: str) -> str:
    """With control characters as escapes, since they can move a cursor or turn a line around."""
    if text.isprintable():
        return text
    return "".join(
        ascii(own)[1:-1] if unicodedata.category(own) in _UNSEEN and own not in _JOINERS else own
        for own in text
    )


def number(value: float | None, digits: int = 2) -> str:
    return MISSING if value is None else f"{value:.{digits}f}"


def percent(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1%}"


def metric(name: str, value: float | None) -> str:
    """One of a task's, whose scale is not known."""
    if name.endswith("accuracy") or value is None:
        return percent(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def metric_names(row: dict[str, Any]) -> list[str]:
    """Those in a round's line, the main one first. A task with none is judged by its loss."""
    return row.get("metrics", ["accuracy"]) or ["loss"]


def metric_title(name: str) -> str:
    return name.upper() if len(name) < 5 and name != "loss" else name.capitalize().replace("_", " ")


def size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def privacy(row: dict[str, Any]) -> str:
    """An epsilon never stands without its delta and its unit."""
    if row["epsilon"] is None:
        return "no guarantee"
    return f"epsilon {rounded_up(row['epsilon'])} per {row['privacy_unit']}, delta {row['delta']:g}"


def rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 100) / 100:,.2f}" if epsilon < 100 else f"{math.ceil(epsilon):,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def component_text(described: dict[str, Any]) -> str:
    """Such as `topk (ratio 0.1)`."""
    settings = [f"{k} {v}" for k, v in described.items() if k != "name" and v not in (None, [])]
    return described["name"] + (f" ({', '.join(settings)})" if settings else "")
