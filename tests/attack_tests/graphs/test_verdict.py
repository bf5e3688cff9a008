"""Leaked edges count in a graph's verdict, and lucky ones do not."""

import pytest
import torch
from graph_victims import private_graph

from attacks import MODALITIES, Reconstruction, score_graph

GRAPH = MODALITIES.build("graph")
NODES = 16
STAR = torch.stack([torch.zeros(NODES - 1, dtype=torch.long), torch.arange(1, NODES)])
CHAIN = torch.stack([torch.arange(NODES - 1), torch.arange(1, NODES)])


def scored(guess, guessed_edges, features, labels, edges):
    found = Reconstruction(guess, labels, "test", 1.0, guessed_edges, {})
    return score_graph(found, features, labels, edges)


def with_rough_features(guessed_edges):
    _, labels, edges = private_graph(NODES)
    features = torch.rand(NODES, 40) + 1
    return scored(features + 0.1 * torch.rand(NODES, 40), guessed_edges, features, labels, edges)


def test_edges_leak_where_no_feature_counts_as_recovered():
    right, wrong = map(with_rough_features, (private_graph(NODES)[2], CHAIN))
    assert (right["exact_nodes"], right["feature_f1"]) == (0, right["baseline_feature_f1"])
    assert (GRAPH.is_broken(right), GRAPH.is_broken(wrong)) == (True, False)
    assert GRAPH.leaks([right, *[wrong] * 20], 4)
    assert not GRAPH.leaks([right, *[wrong] * 2000], 4)
    del right["edges_beat_luck"]
    assert not GRAPH.is_broken(right)


@pytest.mark.parametrize("edges", [STAR, CHAIN], ids=["star", "chain"])
@pytest.mark.parametrize("spread", [0, 1], ids=["public mean", "public nodes"])
def test_a_public_guess_with_the_right_shape_is_no_leak(edges, spread):
    labels, scores = torch.zeros(NODES, dtype=torch.long), []
    for _ in range(100):
        guess = 1.5 + spread * (torch.rand(NODES, 40) - 0.5)
        scores.append(scored(guess, edges, torch.rand(NODES, 40) + 1, labels, edges))
    assert not any(map(GRAPH.is_broken, scores))


def test_edges_that_follow_from_the_labels_are_no_leak():
    labels = torch.arange(NODES) % 4
    edges = (labels[:, None] == labels).nonzero().T
    means = torch.rand(4, 40)[labels] + 1
    scores = scored(means, edges, means + 0.1 * torch.rand(NODES, 40), labels, edges)
    assert (scores["edge_f1"], GRAPH.is_broken(scores)) == (1, False)


def test_right_edges_that_no_test_can_tell_from_luck_rule_out_resisting():
    features, labels, edges = private_graph(9)
    small = scored(features, edges, features, labels, edges)
    assert small["edges_beat_luck"] is None
    stored_in_format_1 = {key: value for key, value in small.items() if key != "edges_beat_luck"}
    for scores in (small, stored_in_format_1):
        assert "Edges came back" in GRAPH.blind_spot([scores])
    features, labels, edges = private_graph(NODES)
    wrong = scored(features, CHAIN, features, labels, edges)
    assert (wrong["edges_beat_luck"], GRAPH.blind_spot([wrong])) == (False, None)
