"""The k-nearest-neighbour graph that stands in when no graph is given."""

import numpy as np
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

from ....core.memory import check_memory
from .adjacency import incoming
from .arrays import Features

# Its two ends, in the search's result and in the matrices that are made of it.
_BYTES_PER_EDGE = 64


class NeighbourGraph:
    """A graph with an edge to each row from its nearest others, all of them if they are fewer."""

    def __init__(self, features: Features, neighbours: int) -> None:
        count = features.shape[0]
        check_memory(
            _BYTES_PER_EDGE * count * min(neighbours, count - 1),
            f"A graph of {neighbours:,} neighbours for each of {count:,} rows",
            "Lower n_neighbors.",
        )
        self._features = features
        self._index = NearestNeighbors().fit(features)
        self._nearest = np.empty((count, 0), dtype=np.int64)
        if count > 1:
            self._nearest = self._index.kneighbors(None, min(neighbours, count - 1), False)

    def graph(self) -> sparse.csr_array:
        return _graph_of(self._nearest)

    def joined_by(self, rows: Features) -> tuple[Features, sparse.csr_array]:
        """The features and the graph with `rows` as further nodes, at the end.

        They receive edges and send none, so no row's prediction depends on another's.
        """
        if sparse.issparse(self._features):
            rows = sparse.csr_array(rows)
            features = sparse.vstack([self._features, rows], format="csr")
        else:
            rows = rows if isinstance(rows, np.ndarray) else rows.toarray()
            features = np.vstack([self._features, rows])
        found = self._index.kneighbors(rows, self._nearest.shape[1] + 1, False)
        # A row that is already a node takes that node's neighbours, not the node as one of them.
        is_known = (self._features[found[:, 0]] != rows).sum(axis=1) == 0
        nearest = np.where(is_known[:, None], self._nearest[found[:, 0]], found[:, :-1])
        return features, _graph_of(np.vstack([self._nearest, nearest]))


def _graph_of(nearest: np.ndarray) -> sparse.csr_array:
    count, neighbours = nearest.shape
    return incoming(nearest.ravel(), np.arange(count).repeat(neighbours), count)
