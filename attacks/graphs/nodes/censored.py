"""Word sets from the entries that top-k sent.

A word's column is the sum of its nodes' error vectors, and what was sent of it is exact. So a few
entries prove which nodes a word has, and its other entries then fill gaps in those nodes' vectors.
"""

from contextlib import suppress

import numpy as np
from scipy.optimize import nnls

from ...effort import Stop
from .sparse_basis import sparse_basis

_PROOF = 3
"""So many entries that a sum predicts to rounding error are no accident."""
_LEAST_NOISE = 2e-6
"""Float64 cannot weigh a more exact entry against one that was left out."""
_MOST_NODES = 64
_MOST_COLUMNS = 600


def decode_censored(columns: np.ndarray, noise: float, stop: Stop) -> tuple[np.ndarray, float]:
    """Rows of 0s and 1s, and the share of the distinct columns that they are proven to explain.

    Args:
        columns: Units by words, with 0 for an entry that was too small to be sent.
        noise: The standard deviation of a sent entry's error.
        stop: Ends the search early.
    """
    noise = max(noise, _LEAST_NOISE)
    squares = np.square(columns).sum(0)
    distances = squares[:, None] + squares - 2 * columns.T @ columns
    leaders = (distances < 25 * noise**2 * len(columns)).argmax(1)
    first, kinds, repeats = np.unique(leaders, return_inverse=True, return_counts=True)
    if len(first) > _MOST_COLUMNS or repeats.max() < 3:
        return columns[:0], 0.0
    sums = _Sums(columns[:, first].T, noise)
    # A column that many words share, or a small one, is likeliest to be one node's.
    order = np.lexsort((squares[first], repeats < 3))
    for index in order[repeats[order] >= 3][:_MOST_NODES]:
        if not sums.explain(index):
            sums.found(index)
    while not sums.proven.all():
        waiting = order[~sums.proven[order]]
        if stop(len(waiting) * (1e-3 + 2e-6 * sums.count**2)):
            break
        if not sum(sums.explain(index) for index in waiting):
            if sums.count >= _MOST_NODES:
                break
            sums.found(waiting[np.argmin(squares[first][waiting] / repeats[waiting])])
    sums.drop_sums()
    return _as_words(sums, kinds, stop), float(sums.proven.mean())


def _as_words(sums: "_Sums", kinds: np.ndarray, stop: Stop) -> np.ndarray:
    """A node with no word of its own was found as a sum with another. The span is still right."""
    rows, proven = sums.codes[kinds].T, sums.proven[kinds]
    if rows[:, proven].min() < 0:
        basis = sparse_basis(np.linalg.qr(rows[:, proven].T)[0].T, 1e-4, stop)
        if basis is not None:
            rows = np.linalg.lstsq(rows[:, proven].T, basis.T)[0].T @ rows
    rows = (rows > 0.5).astype(float)
    return rows[rows.any(1)]


class _Sums:
    """A Gaussian belief about the nodes' vectors, unit by unit, given the proven columns."""

    def __init__(self, columns: np.ndarray, noise: float) -> None:
        self._columns, self._sent = columns, columns != 0
        self._small = np.abs(columns[self._sent]).min() ** 2 / 3
        self._variances = np.where(self._sent, noise**2, self._small)
        self._founders: list[int] = []
        self.codes = np.zeros((len(columns), 0))
        self.proven = np.zeros(len(columns), dtype=bool)

    @property
    def count(self) -> int:
        return len(self._founders)

    def found(self, index: int) -> None:
        """Take this column to be a new node's vector."""
        self._founders.append(index)
        self.codes[index] = 0
        self.codes = np.c_[self.codes, np.arange(len(self.codes)) == index]
        self.proven[index] = True
        self._refit()

    def explain(self, index: int) -> bool:
        if self.count:
            self.codes[index], self.proven[index] = self._decode(index, np.arange(self.count))
            if self.proven[index]:
                self._refit()
        return bool(self.proven[index])

    def drop_sums(self) -> None:
        """Replace each node that later ones turn out to add up to."""
        for node in reversed(range(self.count)):
            others = np.delete(np.arange(self.count), node)
            if len(others) and (result := self._decode(self._founders[node], others))[1]:
                self.codes = self.codes[:, others] + self.codes[:, node, None] * result[0]
                del self._founders[node]
                self._refit()

    def _refit(self) -> None:
        codes, weights = self.codes[self.proven], 1 / self._variances[self.proven].T
        precision = (codes.T * weights[:, None]) @ codes
        self._spread = np.linalg.inv(precision + 1e-6 / self._small * np.eye(self.count))
        self._means = np.zeros((len(weights), self.count))
        for _ in range(2):  # The weights span ten digits, so solve again for what is left.
            pull = (weights * (self._columns[self.proven].T - self._means @ codes.T)) @ codes
            self._means += (self._spread @ pull[..., None])[..., 0]

    def _decode(self, index: int, nodes: np.ndarray) -> tuple[np.ndarray, bool]:
        """The likeliest sum of `nodes` for a column, and whether it is proven."""
        column, own = self._columns[index], self._variances[index]
        means, spread = self._means[:, nodes], self._spread[:, nodes][:, :, nodes]
        weights = (own + 1e-3 * self._small + np.einsum("uaa->u", spread).clip(min=0) / 4) ** -0.5
        system, wanted = means * weights[:, None], column * weights
        starts = [np.zeros(len(nodes))]
        with suppress(RuntimeError):
            starts.append(nnls(system, wanted)[0].round().clip(0, 1))
        starts.append(np.linalg.lstsq(system, wanted)[0].round().clip(-1, 1))
        best, least = starts[0], np.inf
        for start in np.unique(starts, axis=0):
            code, surprise = _descend(start, column, own, means, spread)
            variances = own + ((spread @ code) @ code).clip(min=0)
            fits = np.square(column - means @ code) < 30 * variances
            sharp = self._sent[index] & (variances < 1e-4 * self._small)
            if fits.all() and sharp.sum() >= _PROOF:
                return code, True
            if surprise < least:
                best, least = code, surprise
        return best, False


def _descend(
    code: np.ndarray, column: np.ndarray, own: np.ndarray, means: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, float]:
    """Flip one or two entries of `code` while that makes `column` less of a surprise."""
    a, b = np.triu_indices(len(code))
    pair, least = a != b, np.inf
    alone, between = np.einsum("uaa->ua", spread), 2 * spread[:, a, b] * pair
    for _ in range(6):
        signs = np.where(code == 1, -1.0, 1.0)
        rest, along = column - means @ code, spread @ code
        variance = own + (along @ code).clip(min=0)
        least = float(_surprise(rest, variance).sum())
        shifts, widths = means * signs, alone + 2 * signs * along
        rests = rest[:, None] - shifts[:, a] - shifts[:, b] * pair
        added = widths[:, a] + widths[:, b] * pair + between * (signs[a] * signs[b])
        surprises = _surprise(rests, np.maximum(variance[:, None] + added, own[:, None])).sum(0)
        if surprises[move := surprises.argmin()] >= least:
            break
        code, least = code.copy(), float(surprises[move])
        code[[a[move], b[move]]] += signs[[a[move], b[move]]]
    return code, least


def _surprise(errors: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Twice the negative log-likelihood, capped so that a near miss still shows the way."""
    return np.minimum(np.square(errors) / variances + np.log(variances), 6.0)
