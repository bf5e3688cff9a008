"""The sparse, non-negative rows that span a given space."""

import numpy as np
from scipy.linalg import qr
from scipy.optimize import Bounds, LinearConstraint, milp

from ...effort import Stop

_SWEEPS = 4


def sparse_basis(basis: np.ndarray, blur: float, stop: Stop) -> np.ndarray | None:
    """Non-negative rows with the span of `basis`, each with a maximum of 1, or None.

    Of all such bases with rows of sum 1, sparse features have the greatest volume. The volume is
    linear in one row, so a linear program finds the best row given the others.

    Args:
        basis: Orthonormal rows.
        blur: The relative error of an entry.
        stop: Ends the search early.
    """
    tolerance = float(np.clip(3 * blur, 1e-5, 0.1))
    rows = np.linalg.solve(basis[:, _anchors(basis)], basis)
    for _ in range(_SWEEPS):
        changed = False
        for index in range(len(rows)):
            if _is_isolated(rows, index, tolerance):
                continue
            if stop(2e-3 + 1e-8 * len(rows) * rows.size):
                break
            lighter = _lightest(rows, index, tolerance)
            if lighter is not None and not np.allclose(lighter, rows[index], atol=10 * tolerance):
                rows[index], changed = lighter / lighter.max(), True
        if not changed:
            break
    rows /= np.abs(rows).max(1, keepdims=True)
    rows = np.stack([_snapped(basis, row, tolerance) for row in rows])
    _prefer_binary(rows, stop)
    # Any r rows can be given r - 1 zeros each. Only more zeros than that are evidence.
    sparse = (rows >= 0).all(1) & ((rows == 0).sum(1) > len(rows))
    return rows[sparse] if sparse.mean() >= 0.75 or len(rows) == 1 else None


def _anchors(basis: np.ndarray) -> np.ndarray:
    """Independent columns, the most repeated first: those tend to belong to one node alone."""
    directions = basis / np.linalg.norm(basis, axis=0).clip(min=1e-30)
    repeats = (directions.T @ directions > 0.999).sum(0)
    return qr(directions * repeats**2, mode="r", pivoting=True)[1][: len(basis)]


def _is_isolated(rows: np.ndarray, index: int, tolerance: float) -> bool:
    """The row is non-negative and every other has a word of its own, so none can be subtracted."""
    present = np.abs(rows) > tolerance
    private = (present & (present.sum(0) == 1) & (rows > 0)).any(1)
    private[index] = True
    return bool(private.all() and rows.min() >= -tolerance)


def _lightest(rows: np.ndarray, index: int, tolerance: float) -> np.ndarray | None:
    """The non-negative row of least sum that is row `index` plus any mix of the others."""
    others = np.delete(rows, index, 0)
    if not len(others):
        return None
    cleaned = np.where(np.abs(others) > tolerance, others, 0)
    own = np.where(np.abs(rows[index]) > tolerance, rows[index], 0)
    for sign in (1, -1):
        constraint = LinearConstraint(cleaned.T, -sign * own - tolerance, np.inf)
        result = milp(cleaned.sum(1), constraints=constraint, bounds=Bounds(-np.inf, np.inf))
        if result.success:
            row = sign * rows[index] + result.x @ others
            # The slack leaves the solution slightly off the zeros that define it.
            zeros = np.abs(row) <= max(5 * tolerance, 1e-3 * row.max())
            return row - np.linalg.lstsq(others[:, zeros].T, row[zeros], rcond=1e-3)[0] @ others
    return None


def _snapped(basis: np.ndarray, row: np.ndarray, tolerance: float) -> np.ndarray:
    """The row as 0s and 1s if the space holds that, else with its near-zeros made zeros."""
    pattern = (row > 0.5).astype(float)
    outside = np.linalg.norm(pattern - (basis @ pattern) @ basis)
    if pattern.any() and outside <= tolerance * np.sqrt(len(row)) / 3:
        return pattern
    return np.where(np.abs(row) > 3 * tolerance, row, 0)


def _prefer_binary(rows: np.ndarray, stop: Stop) -> None:
    """Among rows of 0s and 1s, another is a mix of similar nodes. Undo such mixes in place."""
    binary = np.isin(rows, (0, 1)).all(1)
    for index in np.flatnonzero(~binary) if binary.mean() >= 0.6 else ():
        if stop(1e-6 * len(rows) * rows.size):
            return
        # Equal columns get equal entries, so one of each kind is enough.
        _, first, kind = np.unique(rows.round(2), axis=1, return_index=True, return_inverse=True)
        few = rows[:, first]
        anchors = _anchors(np.linalg.qr(few.T)[0].T)
        residual = np.eye(len(first))
        residual[:, anchors] -= np.linalg.solve(few[:, anchors], few).T
        in_span = LinearConstraint(np.where(np.abs(residual) > 0.01, residual, 0), -0.1, 0.1)
        weight = np.zeros(len(first))
        weight[anchors] = np.linalg.inv(few[:, anchors])[:, index].round(2)
        for sign in (1, -1):
            result = milp(
                np.bincount(kind),
                constraints=[in_span, LinearConstraint(sign * weight, 0.2, np.inf)],
                integrality=np.ones(len(first)),
                bounds=Bounds(0, 1),
                options={"node_limit": 100},
            )
            if result.x is not None:
                rows[index] = result.x.round()[kind]
                break
        else:
            return
