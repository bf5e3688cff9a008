"""One try at a whole graph: fit, round and verify. The best try is kept."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import pad

from harness.core.randomness import torch_stream
from harness.observation import Observation
from harness.tasks.task import IGNORED

from ...effort import Effort
from ..client.evidence import Evidence
from ..client.verification import Verifier
from ..client.victim import class_count, has_dropout
from ..dense.model import DenseModel, Guess, one_hot
from ..nodes.features import scalings
from .mismatch import SOLVED, Mismatch
from .neighbourhoods import Settled, settle
from .relaxed import Freedom, fit, random_guess
from .sizes import resized

STEPS = 100
SHORT_STEPS = 40
NEAR = 0.05
_DOUBTED = 5


@dataclass(frozen=True, eq=False)
class Candidate:
    """A whole graph, and how well it fits.

    Attributes:
        rows: The features before scaling.
        scaling: The convention for their size.
        mismatch: The objective for the scaled features.
        soft: The relaxed fit, and `value` its mismatch.
        hard: That fit, rounded.
        distance: Of its replayed update from the observed one.
    """

    rows: Tensor
    scaling: str
    mismatch: Mismatch
    soft: Guess
    value: float
    hard: Guess
    distance: float

    @property
    def features(self) -> Tensor:
        return _mixed(self.mismatch.features, self.hard)

    def worst(self) -> list[int]:
        """The nodes, those that fit worst first."""
        return self.mismatch.by_node(self.soft).argsort(descending=True).tolist()


class Attempts:
    """`kept` holds the best graph so far, also after an interruption.

    Attributes:
        exact: The true graph may match the update, so it is worth searching on for it.
    """

    def __init__(
        self, observation: Observation, evidence: Evidence, effort: Effort, seed: int
    ) -> None:
        self.kept: Candidate | None = None
        self.observation, self.evidence = observation, evidence
        self.effort, self.generator = effort, torch_stream(seed, "graph")
        self._classes, self._verifier = class_count(observation), Verifier(observation)
        self.dropout = has_dropout(observation)
        self.exact = evidence.verifiable and not self.dropout

    @property
    def best(self) -> Candidate:
        assert self.kept is not None
        return self.kept

    @property
    def verified(self) -> bool:
        return self.kept is not None and self.kept.distance <= self._verifier.tolerance

    def finished(self) -> bool:
        return self.kept is not None and (self.verified or self.effort.spent())

    def ambiguous_labels(self) -> list[int]:
        """The nodes of a verified graph whose labels the update leaves open."""
        if not self.verified:
            return []
        hard = self.best.hard
        return self._verifier.ambiguous_labels(self.best.features, hard.edge_index(), hard.labels())

    def fresh(self, rows: Tensor) -> Guess:
        return random_guess(rows, self._classes, self.generator)

    def mismatch(self, features: Tensor) -> Mismatch:
        return Mismatch(self.observation, self.evidence, features)

    def settle(self, features: Tensor, start: Settled | None = None) -> Settled:
        self.effort.spend(0.02)
        model = DenseModel(self.observation, replace(self.evidence, steps=None), features)
        return settle(model, self.effort, start)

    def run(
        self,
        rows: Tensor,
        scaling: str,
        start: Guess | None = None,
        steps: int = STEPS,
        margin: float = 1.0,
        fixed: Settled | None = None,
    ) -> None:
        """The result is kept if it beats the best by `margin`. `fixed` is as in `fit`."""
        best, tolerance = self.kept, self._verifier.tolerance
        if self.finished():
            return
        same = best is not None and rows is best.rows and scaling == best.scaling
        mismatch = self.best.mismatch if same else self.mismatch(scaled(rows, scaling))
        start = start or self.fresh(rows)
        soft, value = fit(mismatch, start, steps, self.effort, self._freedom(scaling, start), fixed)
        hard, cost = self._rounded(soft), mismatch.model.cost(soft)
        if scaling == "fitted" and not self.dropout:
            hard = resized(mismatch, hard, lambda: self.effort.spend(len(rows) * cost / 4))
        elif self.exact and SOLVED < value < NEAR and not self.effort.spend(12 * cost):
            hard = self._rounded(_mended(mismatch, soft, hard))
        distance = self._distance(mismatch, hard)
        if best is None or value < margin * best.value or distance <= tolerance:
            self.kept = Candidate(rows, scaling, mismatch, soft, value, hard, distance)

    def run_directed(self) -> None:
        """Twice the unknowns always fit better, so only a verified directed graph is kept."""
        best = self.best
        if self.finished():
            return
        start, mixing = self.fresh(best.rows), best.hard.mixing
        mismatch = best.mismatch if mixing is None else self.mismatch(best.features)
        soft, value = fit(mismatch, start, 2 * STEPS, self.effort, directed=True)
        hard = self._rounded(soft)
        self._keep_if_verified(hard, mismatch=mismatch, soft=soft, value=value)
        if self.verified:
            # Far from the labels, only one direction of an undirected edge leaves a trace.
            both = hard.adjacency.maximum(hard.adjacency.T)
            self._keep_if_verified(replace(hard, adjacency=both))

    def prune(self) -> None:
        """Take out of a verified graph what leaves no trace, since it would be a mere guess.

        That can be an edge between unlabelled nodes, or such a node, unless the granted labels
        count it.
        """
        unlabelled = self.best.hard.labels() == IGNORED
        adjacency = self.best.hard.adjacency
        doubtful = (adjacency + adjacency.T).triu() * (unlabelled[:, None] & unlabelled)
        for a, b in doubtful.nonzero().tolist():
            adjacency = self.best.hard.adjacency.clone()
            adjacency[a, b] = adjacency[b, a] = 0
            self._keep_if_verified(replace(self.best.hard, adjacency=adjacency))
        granted = self.observation.labels
        for node in reversed(unlabelled.nonzero()[:, 0].tolist()):
            best = self.best
            if granted is None or len(best.rows) > len(granted):
                rest = torch.arange(len(best.rows), device=best.rows.device) != node
                mismatch, soft = self.mismatch(best.features[rest]), best.soft.among(rest)
                hard, rows = best.hard.among(rest), best.rows[rest]
                self._keep_if_verified(hard, rows=rows, mismatch=mismatch, soft=soft)

    def _keep_if_verified(self, hard: Guess, **changes: Any) -> None:
        trial = replace(self.best, hard=hard, **changes)
        if (distance := self._distance(trial.mismatch, hard)) <= self._verifier.tolerance:
            self.kept = replace(trial, distance=distance)

    def _freedom(self, scaling: str, start: Guess) -> Freedom | None:
        count = len(start.targets)
        if scaling == "fitted":
            known = self.best.features.amax(1)
            sizes = known.mean().repeat(count)
            sizes[: len(known)] = known.where(known > 0, known.mean())
            sizes = sizes if start.mixing is None else start.mixing.diagonal()
            return Freedom(sizes.log(), lambda values: values.exp().diag())
        if scaling == "mixed":
            mixing = torch.randn(count, count, generator=self.generator).to(start.targets)
            return Freedom(0.3 * mixing / count**0.5, lambda values: values, rate=0.03)
        return None

    def _rounded(self, soft: Guess) -> Guess:
        hard, granted = soft.rounded(), self.observation.labels
        if granted is None:
            return hard
        # Granted labels come in the client's order of nodes, which is unknown.
        granted = pad(granted, (0, max(0, len(soft.targets) - len(granted))), value=IGNORED)
        options = one_hot(granted.to(soft.targets.device), self._classes).to(soft.targets)
        _, chosen = linear_sum_assignment(torch.cdist(soft.targets, options).square().cpu())
        return replace(hard, targets=options[chosen]) if options[chosen].any() else hard

    def _distance(self, mismatch: Mismatch, hard: Guess) -> float:
        return self._verifier(_mixed(mismatch.features, hard), hard.edge_index(), hard.labels())


@torch.no_grad()
def _mended(mismatch: Mismatch, soft: Guess, hard: Guess) -> Guess:
    """The best of some other roundings. A fit hardly tells nodes with the same neighbours apart."""
    # Attention is normalised, so a hub's edges can all be faint.
    faint = replace(hard, adjacency=(soft.adjacency > 0.2).to(hard.adjacency))
    hard = min(hard, faint, key=mismatch.__call__)
    unsure = (soft.targets - hard.targets).norm(dim=1).argsort()[-_DOUBTED:]
    doubted = torch.cat([unsure, mismatch.by_node(hard).argsort()[-_DOUBTED:]]).unique()

    def relabelled(values: Tensor, nodes: Tensor = doubted) -> Guess:
        rows = values.view(len(nodes), -1).to(soft.targets)
        return replace(hard, targets=hard.targets.index_copy(0, nodes, rows))

    # Given the edges, the gradient is linear in the labels. Where they tie, one must give way.
    solved = relabelled(mismatch.newton(relabelled, hard.targets[doubted].flatten()))
    hard = min(hard, solved.rounded(), key=mismatch.__call__)
    for node in unsure[:, None]:
        second = one_hot((soft.targets - hard.targets)[node].argmax(1), soft.targets.shape[1])
        hard = min(hard, relabelled(second, node), key=mismatch.__call__)
    return hard


def scaled(rows: Tensor, scaling: str) -> Tensor:
    """The rows under a convention. Where a fit finds their sizes, they stay as they are."""
    return rows if scaling in ("mixed", "fitted") else scalings(rows).get(scaling, rows)


def _mixed(features: Tensor, guess: Guess) -> Tensor:
    return features if guess.mixing is None else guess.mixing @ features
