"""A graph's nodes: their default attack, their scores, and when they count as leaked."""

from statistics import fmean

from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.inputs import Inputs
from harness.observation import Observation
from meta import Params

from ..attack import Budget, Reconstruction
from ..modality import MODALITIES, Leakage, Modality, Scores
from .recovery import GraphRecovery
from .scoring import score_graph

_F1_OVER = 0.2


@MODALITIES.register("graph")
class Graph(Modality):
    """Nodes' features and their edges, scored by F1 beside chance."""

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
        has_exact = scores["exact_nodes"] > 10 * scores["baseline_exact_nodes"]
        return has_exact or scores["feature_f1"] >= scores["baseline_feature_f1"] + _F1_OVER

    def blind_spot(self, messages: list[Scores]) -> str | None:
        if fmean(scores["baseline_feature_f1"] for scores in messages) + _F1_OVER > 1:
            return "The features are so dense that feature F1 would miss an approximate recovery."
        return None


@MODALITIES.register("graphs")
class WholeGraphs(Modality):
    """Many graphs with a target each."""

    no_reconstruction = "no attack here rebuilds whole graphs from a model that pools their nodes."
