"""A graph's nodes: their default attack, their scores, and when they count as leaked."""

from statistics import fmean

from scipy.stats import binom

from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.inputs import Inputs
from harness.observation import Observation
from meta import Params

from ..attack import Budget, Reconstruction
from ..modality import LUCK, MODALITIES, Leakage, Modality, Scores
from .recovery import GraphRecovery
from .scoring import SHUFFLES, score_graph

_F1_OVER = 0.2


@MODALITIES.register("graph")
class Graph(Modality):
    """One graph's node features and edges, scored by F1 beside chance.

    A message is broken, and leaks, if nodes are recovered exactly at over ten times the chance
    rate, or if feature F1 beats chance by 0.2. It is also broken if edge F1 beats chance by 0.2 and
    the edges pass the permutation test of `score_graph`, which luck does once in 10,000 messages.
    Such messages leak if luck would seldom give so many. Labels alone do not count.

    A failed attack is inconclusive if the features are so dense that chance has an F1 above 0.8, or
    if the edges beat chance by 0.2 in a graph that is too small for the permutation test.
    """

    leakage = Leakage("feature_f1", "feature_f1", "edge_f1")
    scale_invariant = "graph-matching"

    def attack(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        return GraphRecovery().run(observation, budget, seed)

    def score(self, found: Reconstruction, truth: Params) -> Scores:
        graph = truth["inputs"], truth["labels"], truth["edge_index"]
        return score_graph(found, *graph, mean_features=truth["public/mean_features"])

    def examples(self, description: Inputs, tensors: Params) -> GraphExamples:
        edges = tensors.get("edge_index", tensors["labels"].new_zeros(2, 0))
        return GraphExamples.of(tensors["inputs"], edges, tensors["labels"])

    def is_broken(self, scores: Scores) -> bool:
        return _gave_features(scores) or _gave_edges(scores)

    def leaks(self, messages: list[Scores], classes: int, luck: float = LUCK) -> bool:
        by_luck = binom.sf(sum(map(_gave_edges, messages)) - 1, len(messages), 1 / (SHUFFLES + 1))
        return any(map(_gave_features, messages)) or bool(by_luck < luck)

    def blind_spot(self, messages: list[Scores]) -> str | None:
        if fmean(scores["baseline_feature_f1"] for scores in messages) + _F1_OVER > 1:
            return "The features are so dense that feature F1 would miss an approximate recovery."
        if any(_has_good_edges(s) and s.get("edges_beat_luck") is None for s in messages):
            return "Edges came back well above chance, and no test could tell that from luck."
        return None


def _gave_features(scores: Scores) -> bool:
    has_exact = scores["exact_nodes"] > 10 * scores["baseline_exact_nodes"]
    return has_exact or scores["feature_f1"] >= scores["baseline_feature_f1"] + _F1_OVER


def _gave_edges(scores: Scores) -> bool:
    # Scores stored in format 1 may lack the test.
    return bool(scores.get("edges_beat_luck")) and _has_good_edges(scores)


def _has_good_edges(scores: Scores) -> bool:
    return scores["edge_f1"] >= scores["baseline_edge_f1"] + _F1_OVER


@MODALITIES.register("graphs")
class WholeGraphs(Modality):
    """Many graphs with a target each."""

    no_reconstruction = "no attack here rebuilds whole graphs from a model that pools their nodes."
