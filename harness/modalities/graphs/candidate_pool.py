"""A graph's nodes and edges as the candidates of a membership trial."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from meta import Params

from ...data.candidate_pool import CandidatePool
from ...tasks.task import IGNORED
from ..examples import Examples
from ..tables.examples import TableExamples
from ..tables.inputs import TableInput
from .examples import GraphExamples

if TYPE_CHECKING:
    from .data import GraphData

MOST_EDGES = 500


class NodePool(CandidatePool):
    """A candidate is a node's features and class, without its edges. Test nodes are public."""

    _data: "GraphData"

    @property
    def labels(self) -> Tensor:
        return self._data.labels.where(~self._data.test, IGNORED)

    def examples(self, rows: np.ndarray) -> Examples:
        features, labels = self._data.features[rows], self._data.labels[rows]
        return TableExamples(features, labels, TableInput(features.shape[1]))

    def public(self) -> Examples:
        return self.examples(np.flatnonzero(self._data.test.numpy()))

    def members(self, trained_on: Examples, rows: np.ndarray) -> Examples:
        """The nodes whose labels were trained on, and their neighbours."""
        rows = self._rows_of(trained_on, rows)
        return self.examples(rows[self._reached(trained_on, rows)])

    def links(
        self, trained_on: Examples, rows: np.ndarray, places: np.ndarray, rng: np.random.Generator
    ) -> Params:
        """Edges into those nodes, each beside a pair of members that only the update tells from it.

        That pair has the same classes, and features that are as similar.
        """
        assert isinstance(trained_on, GraphExamples)
        rows = self._rows_of(trained_on, rows)
        nodes, places = self._reached(trained_on, rows)[places >= 0], places[places >= 0]
        position = np.full(len(rows), -1)
        position[nodes] = np.arange(len(nodes))
        edges = position[trained_on.edge_index.cpu().numpy()]
        sources, targets = edges[:, (edges >= 0).all(0)]
        taken = np.eye(len(nodes), dtype=bool)
        taken[sources, targets] = taken[targets, sources] = True
        features = self._data.features[rows[nodes]].float()
        # A rare feature says more of two nodes that share it.
        features = normalize(features / features.square().mean(0).pow(0.25).clamp(min=1e-12))
        similarity, classes = (features @ features.T).numpy(), self.labels[rows[nodes]].numpy()

        is_trained_on = np.isin(nodes[targets], trained_on.nodes.cpu().numpy())
        ends = np.unique(np.sort([sources, targets], axis=0)[:, is_trained_on], axis=1)
        pairs = []
        for one, other in rng.permutation(ends.T)[:MOST_EDGES]:
            rivals = [np.flatnonzero(classes == classes[end]) for end in (one, other)]
            block = np.ix_(*rivals)
            gaps = np.where(
                taken[block], np.inf, np.abs(similarity[block] - similarity[one, other])
            )
            if gaps.min() < np.inf:
                row, column = rng.choice(np.argwhere(gaps == gaps.min()))
                first, second = rivals[0][row], rivals[1][column]
                taken[first, second] = taken[second, first] = True
                pairs += [(one, other), (first, second)]
        if not pairs:
            return {}
        is_edge = torch.arange(len(pairs)) % 2 == 0
        return {"pairs": torch.from_numpy(places[np.array(pairs)]), "is_edge": is_edge}

    def _rows_of(self, trained_on: Examples, held: np.ndarray) -> np.ndarray:
        """Found by their features, since a message may come from part of a client's graph."""
        assert isinstance(trained_on, GraphExamples)
        features = self._data.features[held].numpy()
        rows = {own.tobytes(): row for own, row in zip(features, held, strict=True)}
        return np.array([rows[own.tobytes()] for own in trained_on.features.cpu().numpy()])

    def _reached(self, trained_on: Examples, rows: np.ndarray) -> np.ndarray:
        """Positions in the client's graph."""
        assert isinstance(trained_on, GraphExamples)
        nodes, (sources, targets) = trained_on.nodes.cpu(), trained_on.edge_index.cpu()
        reached = torch.cat([nodes, sources[torch.isin(targets, nodes)]]).unique().numpy()
        return reached[(self.labels[rows[reached]] != IGNORED).numpy()]
