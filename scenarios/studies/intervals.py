"""A figure over seeds."""

from statistics import fmean, stdev
from typing import Any

from scipy.stats import t as student


def interval(values: list[Any]) -> dict[str, Any] | None:
    """The mean, and the half-width of Student's 95% interval, which one seed does not give."""
    if None in values or not values:
        return None
    count = len(values)
    width = float(student.ppf(0.975, count - 1)) * stdev(values) / count**0.5 if count > 1 else None
    return {"mean": fmean(values), "ci95": width}
