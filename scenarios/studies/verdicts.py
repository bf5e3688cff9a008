"""What a cell's messages allow one to say."""

from typing import Any

Row = dict[str, Any]

LEAKS, RESISTED, INCONCLUSIVE = "leaks", "resisted this attack", "inconclusive"


def why_inconclusive(row: Row, control: Row) -> str | None:
    """For a cell that did not leak, what keeps it from having resisted. A control is its own."""
    if row["failures"]:
        return "A seed failed."
    if row.get("not_applicable"):
        return str(row["not_applicable"])
    if row["broken"]:
        return "So little was matched that the labels and luck may explain it."
    if control["failures"]:
        return "A seed of the control failed."
    if control["verdict"] != LEAKS:
        return "The attack did not break the control."
    if row["messages"] < control["messages"]:
        return "Captured clients failed, so fewer messages were attacked than of the control."
    return row.get("blind_spot")
