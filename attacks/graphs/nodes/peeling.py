"""Word sets from columns that are sums of node vectors, where the row space is not enough.

A word's column is the sum of the error vectors of the nodes that use it. So a word of one node
shows that node's vector, however many nodes there are, and through noise that hides the rank.
"""

import math
from contextlib import suppress

import numpy as np
from scipy.optimize import nnls

from ...effort import Stop

_ROUNDS = 12
_MOST_NODES = 256


def peel(columns: np.ndarray, stop: Stop) -> tuple[np.ndarray, float]:
    """Rows of 0s and 1s, and the share of the columns that they explain.

    Args:
        columns: Units by words, with noise of about 1 in each entry.
        stop: Ends the search early.
    """
    solver = _Peeler(columns)
    nodes = solver.repeated(solver.words)[:_MOST_NODES]
    codes = np.zeros((len(solver.words), 0))
    explained = np.zeros(len(codes), dtype=bool)
    for round_number in range(_ROUNDS if len(nodes) else 0):
        nodes = solver.without_sums(nodes)
        codes = solver.decode(solver.words, nodes)
        explained = solver.explains(solver.words, codes, nodes)
        nodes = solver.refitted(nodes, codes[explained], solver.words[explained])
        if stop(4e-8 * len(nodes) * codes.size) or round_number == _ROUNDS - 1:
            break
        usage = codes[explained].sum(0)
        # A vector that explains little may be a sum that hides a node without words of its own.
        doubtful = np.vstack([solver.words[~explained], nodes[usage <= 2]])
        new = solver.repeated(solver.words[~explained])
        if not len(new):
            new = solver.hidden(doubtful, nodes)
        if not len(new):
            new = solver.lightest(solver.words[~explained], max(4, len(nodes) // 4))
        if not len(new) or len(nodes) + len(new) > _MOST_NODES:
            break
        nodes = np.vstack([nodes, new])
    usage = codes.sum(0)
    # One or two words are likelier a leftover than a node, unless nodes are that small.
    kept = usage > (min(2, np.median(usage) / 4) if len(usage) else 0)
    explained &= ~codes[:, ~kept].any(1)
    codes, nodes = codes[:, kept], nodes[: len(kept)][kept]
    if len(nodes) > len(columns):
        codes[~explained] = solver.decode_common(solver.words[~explained], nodes)
    return codes.T, float(explained.mean())


def completed(columns: np.ndarray, stop: Stop) -> np.ndarray:
    """`columns` with estimates for the small entries that top-k left out, in units of their error.

    Equal columns lose the same entries, so they still show the nodes.
    """
    missing = columns == 0
    bound = np.where(missing, np.abs(columns).max(), np.abs(columns)).min(1, keepdims=True)
    _, first, counts = np.unique(columns.round(2), axis=1, return_index=True, return_counts=True)
    nodes = columns[:, first[counts > 1][:_MOST_NODES]].T
    filled, noise = columns, 1.0
    for _ in range(_ROUNDS if len(nodes) else 0):
        solver = _Peeler(filled / noise)
        turned = solver.without_sums(nodes @ solver.axes / noise, strictness=0.5)
        codes = solver.decode(solver.words, turned)
        errors = np.linalg.norm(solver.words - codes @ turned, axis=1)
        trusted = (errors <= np.quantile(errors, 0.5) * 3) & codes.any(1)
        if not trusted.any() or stop(4e-8 * len(nodes) * codes.size):
            break
        nodes = noise * turned @ solver.axes.T
        for _ in range(20):
            filled = np.where(missing, (codes @ nodes).T.clip(-bound, bound), columns)
            nodes = solver.refitted(nodes, codes[trusted], filled.T[trusted])
        rests = np.linalg.norm(filled.T - codes @ nodes, axis=1)
        noise = max(float(np.quantile(rests, 0.8)) / math.sqrt(len(columns)), noise / 2, 0.05)
        # A node with one word of its own is in no group, and shows as a poorly explained column.
        strays = filled.T[rests > 3 * noise * math.sqrt(len(columns))]
        nodes = np.vstack([nodes, strays[np.argsort(np.linalg.norm(strays, axis=1))[:2]]])
    return filled / noise


class _Peeler:
    def __init__(self, columns: np.ndarray) -> None:
        self.axes, values, _ = np.linalg.svd(columns, full_matrices=False)
        self.words = columns.T @ self.axes
        # Rounding errors grow with a column's size.
        self._noise = max(1.0, 2e-6 * float(np.abs(columns).max()))
        self._reach = self._noise * (math.sqrt(len(values)) + 3)
        # Evens out the directions that stand clear of the noise, which makes nodes look unalike.
        self._whitening = 1 / np.hypot(values, 10 * self._noise * math.sqrt(len(self.words)))

    def repeated(self, vectors: np.ndarray, owners: np.ndarray | None = None) -> np.ndarray:
        """The mean of each group of equal vectors, largest group first."""
        owners = np.arange(len(vectors)) if owners is None else owners
        squares = np.square(vectors).sum(1)
        near = squares[:, None] + squares - 2 * vectors @ vectors.T < 2 * self._reach**2
        free, means = squares > self._reach**2, []
        for index in np.argsort(-near.sum(1), kind="stable"):
            group = near[index] & free
            if free[index] and len(set(owners[group])) > 1:
                means.append(vectors[group].mean(0))
                free &= ~group
        return np.reshape(means, (-1, vectors.shape[1]))

    def lightest(self, vectors: np.ndarray, count: int) -> np.ndarray:
        return vectors[np.argsort(np.linalg.norm(vectors * self._whitening, axis=1))[:count]]

    def hidden(self, vectors: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """New vectors that several of `vectors` leave when one node is taken from each."""
        if not len(vectors):
            return vectors
        white, known = vectors * self._whitening, nodes * self._whitening
        gain = 2 * white @ known.T - np.square(known).sum(1)
        likeliest = np.argsort(-gain, axis=1)[:, : max(1, min(6, 2000 // len(vectors)))]
        rests = np.concatenate([vectors[:, None], vectors[:, None] - nodes[likeliest]], 1)
        owners = np.arange(len(vectors)).repeat(rests.shape[1])
        found = self.repeated(rests.reshape(len(owners), -1), owners)
        found = found[~self.explains(found, self.decode(found, nodes), nodes)]
        return self.lightest(found, max(2, len(found) // 2))

    def without_sums(self, nodes: np.ndarray, strictness: float = 1.0) -> np.ndarray:
        kept = np.ones(len(nodes), dtype=bool)
        for index in np.argsort(-np.linalg.norm(nodes * self._whitening, axis=1)):
            kept[index] = False
            vector, others = nodes[index : index + 1], nodes[kept]
            code = self.decode(vector, others)
            kept[index] = not self.explains(vector / strictness, code, others / strictness)[0]
        return nodes[kept]

    def decode(self, vectors: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """For each vector, the nodes whose sum comes nearest to it."""
        codes = np.zeros((len(vectors), len(nodes)))
        if not codes.size:
            return codes
        white = nodes * self._whitening
        # The last row is a slight cost on the number of nodes, for when many sums would fit.
        system = np.vstack([white.T, np.full(len(nodes), 0.05 * np.median(np.abs(white)))])
        for code, vector in zip(codes, vectors * self._whitening, strict=True):
            with suppress(RuntimeError):
                code[:] = nnls(system, np.append(vector, 0))[0] > 0.5
        for index in np.flatnonzero(~self.explains(vectors, codes, nodes)):
            _descend(codes[index], vectors[index] * self._whitening, white)
        return codes

    def decode_common(self, vectors: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        """For words of so many nodes that only the upper bound of 1 makes the sum unique."""
        white = nodes * self._whitening
        gram, pull = white @ white.T, (vectors * self._whitening) @ white.T
        rate = 1 / np.linalg.norm(gram, 2)
        codes = ahead = np.zeros_like(pull)
        for step in range(1000):
            moved = (ahead - rate * (ahead @ gram - pull)).clip(0, 1)
            codes, ahead = moved, moved + step / (step + 3) * (moved - codes)
        return codes > 0.5

    def explains(self, vectors: np.ndarray, codes: np.ndarray, nodes: np.ndarray) -> np.ndarray:
        errors = np.linalg.norm(vectors - codes @ nodes, axis=1)
        return errors <= self._reach * np.sqrt(1 + codes.sum(1))

    def refitted(self, nodes: np.ndarray, codes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        gram = codes.T @ codes + 1e-3 * np.eye(len(nodes))
        return nodes + np.linalg.solve(gram, codes.T @ (vectors - codes @ nodes))


def _descend(code: np.ndarray, vector: np.ndarray, nodes: np.ndarray) -> None:
    """Flip one or two entries of `code` while that brings its sum nearer to `vector`."""
    gram = nodes @ nodes.T
    for _ in range(8):
        signs = 1 - 2 * code
        single = gram.diagonal() - 2 * signs * (nodes @ (vector - code @ nodes))
        change = single[:, None] + single + 2 * np.outer(signs, signs) * gram
        np.fill_diagonal(change, single)
        flips = list(set(np.unravel_index(change.argmin(), change.shape)))
        if change.min() >= 0:
            return
        code[flips] = 1 - code[flips]
