"""Hold targets, and group rows by them: classes, real numbers or sets of labels."""

import numpy as np

from ..core.errors import InputError
from ..core.randomness import numpy_stream

_QUANTILE_BINS = 10
_MOST_ROUNDING = 0.01
"""In standard deviations of a target."""


def in_single_precision(targets: np.ndarray) -> np.ndarray:
    """Finite real targets as float32, unless that would blur their differences."""
    single = targets.astype(np.float32)
    rounding = (single - targets).std(0)
    if np.any((rounding > _MOST_ROUNDING * targets.std(0)) & (np.ptp(targets, axis=0) > 0)):
        raise InputError(
            "The targets lie too close together for their size, as timestamps may: single "
            "precision would blur them. Subtract a constant from them."
        )
    return single


def strata(targets: np.ndarray) -> np.ndarray | None:
    """A whole number for each row: its class, its set of labels, or its value's decile.

    Rows of several real numbers have no such order, and give None.
    """
    if targets.ndim == 1 and targets.dtype.kind != "f":
        return targets
    if targets.size != len(targets):
        are_labels = np.isin(targets, (0, 1)).all()
        return np.unique(targets, axis=0, return_inverse=True)[1].ravel() if are_labels else None
    edges = np.unique(targets)
    if len(edges) > _QUANTILE_BINS:
        edges = np.quantile(targets, np.arange(1, _QUANTILE_BINS) / _QUANTILE_BINS)
    return np.searchsorted(edges, targets.ravel())


def held_out_fifth(targets: np.ndarray) -> np.ndarray:
    """Marks a fifth of the rows of each stratum, drawn at random but the same in every run."""
    if len(targets) < 5:
        raise InputError(f"Of {len(targets)} examples, no fifth can be set aside for testing.")
    order = numpy_stream(0, "test split").permutation(len(targets))
    if (groups := strata(targets)) is not None:
        order = order[np.argsort(groups[order], kind="stable")]
    held_out = np.zeros(len(targets), bool)
    held_out[order[4::5]] = True
    return held_out
