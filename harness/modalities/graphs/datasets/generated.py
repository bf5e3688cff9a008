"""A generated graph that resembles a citation network, and needs no data."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from ....core.randomness import numpy_stream
from ....core.registry import SettingError
from ....data.dataset import DATASETS
from .source import GraphDataset, RawGraph

_CREDIT = "A generated graph: its words, edges and classes are drawn at random, and are not real."
_TOPICAL_SHARE = 0.3
_MAX_VALUES = 2**28


@DATASETS.register("generated-graph")
class GeneratedGraph(GraphDataset):
    """Sparse 0/1 word features that hint at a node's class, and edges that mostly stay within one.

    A fifth of each class is for training, a fifth for validation and two fifths for testing.

    `GraphDataset` describes `normalise` and `labels`, and how a graph is federated.

    Args:
        size: The number of nodes.
        classes: They are equally large.
        words: The number of features.
        words_per_node: Drawn with replacement, so a node may have fewer.
        degree: The mean, before repeated edges are merged.
        homophily: The share of edges that are drawn within a class.
        seed: Chooses the graph. The run's seed does not, so that runs can be compared.
    """

    has_binary_words: ClassVar[bool] = True

    size: PositiveInt = 600
    classes: Annotated[int, Field(ge=2)] = 7
    words: PositiveInt = 400
    words_per_node: PositiveInt = 16
    degree: NonNegativeFloat = 4.0
    homophily: Annotated[float, Field(ge=0, le=1)] = 0.8
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.size < 5 * self.classes:
            raise SettingError("size", f"{self.classes} classes need {5 * self.classes} nodes.")
        if self.words < max(self.classes, self.words_per_node):
            raise SettingError("words", "must be at least classes and words_per_node.")
        if self.size * max(self.words, self.degree) > _MAX_VALUES:
            raise SettingError("size", f"the graph would hold over {_MAX_VALUES:,} values.")
        return self

    def read(self, root: Path) -> RawGraph:
        rng = numpy_stream(self.seed, "generated graph")
        fifth, labels = np.divmod(np.arange(self.size) % (5 * self.classes), self.classes)

        shape = self.size, self.words_per_node
        topical = self._of_class(np.broadcast_to(labels[:, None], shape), self.words, rng)
        any_word = rng.integers(self.words, size=shape)
        used = np.where(rng.random(shape) < _TOPICAL_SHARE, topical, any_word)
        features = np.zeros((self.size, self.words), dtype=np.float32)
        np.put_along_axis(features, used, 1, axis=1)

        sources, anywhere = rng.integers(self.size, size=(2, round(self.size * self.degree / 2)))
        alike = self._of_class(labels[sources], self.size, rng)
        targets = np.where(rng.random(len(sources)) < self.homophily, alike, anywhere)

        splits = {"train": fifth == 0, "validation": fifth == 1, "test": fifth >= 3}
        names = [f"topic {label}" for label in range(self.classes)]
        edges = np.stack([sources, targets])
        return RawGraph(features, edges, labels, names, splits, credit=_CREDIT)

    def _of_class(self, labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """For each label, one of `count` words or nodes. They are dealt to the classes in turn."""
        return labels + self.classes * rng.integers((count - labels - 1) // self.classes + 1)
