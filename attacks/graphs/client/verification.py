"""Send a finished guess through the client's own layers, training and channel."""

import math

import torch
from torch import Tensor

from harness.modalities.graphs.examples import GraphExamples
from harness.observation import Observation
from harness.tasks.task import IGNORED

from ...replay import Replay
from .victim import deterministic_copy

_LOOSEST = 1e-3
"""A tiny step drowns in the weights' rounding, which would then excuse any graph."""


class Verifier:
    """The distance between a graph's update and the observed one, relative to the latter.

    Attributes:
        tolerance: The most that rounding can account for, and never so much that it proves nothing.
    """

    def __init__(self, observation: Observation) -> None:
        self._replay = Replay(observation, model=deterministic_copy(observation.model))
        self._update = observation.update
        self._size = _norm(list(self._update.values()))
        eps = max(torch.finfo(tensor.dtype).eps for tensor in self._update.values())
        self.tolerance = 50 * eps
        if observation.training is not None:
            weights = _norm([observation.model.get_parameter(name) for name in self._update])
            self.tolerance += eps * observation.training.epochs * weights / self._size
        self.tolerance = min(self.tolerance, _LOOSEST)

    @torch.no_grad()
    def __call__(self, features: Tensor, edge_index: Tensor, labels: Tensor) -> float:
        if (labels == IGNORED).all():
            return 1.0
        made = self._replay(GraphExamples.of(features, edge_index, labels))
        distance = _norm([made[name] - seen for name, seen in self._update.items()]) / self._size
        return distance if math.isfinite(distance) else 1.0

    def ambiguous_labels(self, features: Tensor, edge_index: Tensor, labels: Tensor) -> list[int]:
        """Linked nodes with the same other neighbours, whose labels fit as well when traded."""
        near = [{node} for node in range(len(features))]
        pairs = edge_index.T.tolist()
        for a, b in pairs:
            near[a].add(b)
        nodes: set[int] = set()
        for a, b in pairs:
            if a < b and near[a] == near[b] and labels[a] != labels[b] and not {a, b} <= nodes:
                traded = labels.clone()
                traded[[a, b]] = labels[[b, a]]
                if self(features, edge_index, traded) <= self.tolerance:
                    nodes |= {a, b}
        return sorted(nodes)


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.detach().double().norm()) for tensor in tensors))
