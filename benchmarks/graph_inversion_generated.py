"""Generated citation graphs with about the statistics of CiteSeer and PubMed. Nothing is real."""

from dataclasses import dataclass

import numpy as np
import torch

from harness.core.randomness import numpy_stream
from harness.modalities.graphs.data import GraphData
from harness.tasks.task import IGNORED

_NODES = 3000
_TOPICAL_SHARE = 0.3


@dataclass(frozen=True)
class Citations:
    """Words follow Zipf's law, and degrees a power law.

    Attributes:
        words_per_node: The mean number of distinct ones.
        commonest: About the share of nodes that use the commonest word.
        tail: The exponent of the degrees' tail. A lower one gives greater hubs.
        blank: The share of nodes with no word and no label.
        duplicates: The share of nodes that have the words and the label of a neighbour.
        tf_idf: Entries are a word's share of the text times its rarity, and otherwise 1.
    """

    words: int
    words_per_node: int
    commonest: float
    classes: int
    degree: float
    tail: float
    homophily: float
    blank: float = 0.0
    duplicates: float = 0.0
    tf_idf: bool = False

    def generate(self) -> GraphData:
        rng = numpy_stream(0, "benchmark citations", self.words)
        labels = rng.integers(self.classes, size=_NODES)
        edges, features = self._edges(labels, rng), self._features(labels, rng)
        for copy, original in rng.permutation(edges.T)[: round(self.duplicates * _NODES)]:
            features[copy], labels[copy] = features[original], labels[original]
        blank = rng.random(_NODES) < self.blank
        features[blank], labels[blank] = 0, IGNORED
        train = torch.from_numpy(~blank)
        unused = torch.zeros_like(train)
        x, edge_index, y = map(torch.from_numpy, (features.astype(np.float32), edges, labels))
        names = [f"topic {label}" for label in range(self.classes)]
        return GraphData(x, edge_index, y, train, unused, unused, names)

    def _edges(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        fame = 1 + rng.pareto(self.tail, _NODES)
        extra = rng.integers(_NODES, size=round(_NODES * (self.degree / 2 - 1)))
        pairs = []
        for source in [*range(_NODES), *extra]:
            odds = fame * ((labels == labels[source]) == (rng.random() < self.homophily))
            odds[source] = 0
            pairs.append((source, rng.choice(_NODES, p=odds / odds.sum())))
        edges = np.array(pairs).T
        return np.unique(np.hstack([edges, edges[::-1]]), axis=1)

    def _features(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        zipf = 1 / (np.arange(self.words) + self.words_per_node / self.commonest / 5)
        topics = np.stack([rng.permutation(zipf) for _ in range(self.classes)])
        odds = ((1 - _TOPICAL_SHARE) * zipf + _TOPICAL_SHARE * topics) / zipf.sum()
        sizes = rng.gamma(12, self.words_per_node / 12, _NODES).round().astype(int)
        features = np.zeros((_NODES, self.words))
        for row, label, size in zip(features, labels, sizes, strict=True):
            row[rng.choice(self.words, size, replace=False, p=odds[label])] = 1
        if not self.tf_idf:
            return features
        counts = features * rng.geometric(0.55, features.shape)
        rarity = np.log(_NODES / features.sum(0).clip(min=1))
        # A text also holds words outside the vocabulary, so the rows' sizes are unrelated.
        lengths = counts.sum(1, keepdims=True) / rng.uniform(0.3, 0.9, (_NODES, 1))
        return counts / lengths * rarity


GENERATED = {
    "CiteSeer-like": Citations(3703, 32, 0.3, 6, 2.8, 2.5, 0.74, blank=0.01, duplicates=0.01),
    "PubMed-like": Citations(500, 50, 0.6, 3, 4.5, 1.3, 0.8, tf_idf=True),
}
