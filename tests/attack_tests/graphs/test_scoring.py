import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from attacks import Reconstruction
from attacks.graphs.scoring import score_graph
from harness.core.errors import InputError
from scenarios.views.graphs import _colour

FEATURES = torch.tensor([[1.0, 1, 0, 0, 0], [0, 1, 1, 0, 0], [0, 0, 0, 1, 1], [0, 0, 0, 1, 1]])
LABELS = torch.tensor([0, 1, 1, -100])
EDGES = torch.tensor([[0, 1, 2], [1, 2, 3]])


def score(features, labels, edges, **details):
    found = Reconstruction(features, torch.as_tensor(labels), "test", 0.0, edges, details)
    return score_graph(found, FEATURES, LABELS, EDGES)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 2, 1, 0], [2, 0, 3, 1]])
def test_the_truth_in_any_order_is_exact_twins_included(order):
    order = torch.tensor(order)
    scores = score(FEATURES[order], LABELS[order], order.argsort()[EDGES].flip(0))
    for key in (
        "exact_nodes",
        "feature_f1",
        "edge_f1",
        "edge_auc",
        "label_accuracy",
        "exact_graph",
    ):
        assert scores[key] == 1 > scores[f"baseline_{key}"]
    assert scores["baseline_edge_f1"] == 3 / 6
    assert scores["baseline_exact_nodes"] == pytest.approx(1 / 10)


def test_errors_score_as_scikit_learn_scores_them():
    features = FEATURES.clone()
    features[0, 2] = 1
    ranking = torch.rand(4, 4)
    ranking += ranking.T.clone()
    edges = torch.tensor([[0, 1, 0, 0], [1, 2, 2, 3]])
    scores = score(features, [0, 0, 1, 1], edges, edge_scores=ranking.tolist())
    upper, truth = tuple(torch.triu_indices(4, 4, 1)), [1, 0, 0, 1, 0, 1]
    assert scores["feature_f1"] == pytest.approx(f1_score(FEATURES.flatten(), features.flatten()))
    assert scores["edge_f1"] == pytest.approx(f1_score(truth, [1, 1, 1, 1, 0, 0]))
    assert scores["edge_auc"] == pytest.approx(roc_auc_score(truth, ranking[upper]))
    assert (scores["exact_nodes"], scores["exact_graph"]) == (0.75, 0)
    assert scores["label_accuracy"] == pytest.approx(2 / 3)


def test_an_invented_label_spoils_the_whole_graph():
    scores = score(FEATURES, [0, 1, 1, 1], EDGES)
    assert (scores["edge_f1"], scores["label_accuracy"], scores["exact_graph"]) == (1, 1, 0)


def test_missing_and_invented_nodes_count_against_the_attack():
    short = score(FEATURES[:2], [0, 1], EDGES[:, :1])
    assert (short["exact_nodes"], short["edge_f1"], short["matches"]) == (0.5, 0.5, [0, 1, -1, -1])
    extra = score(torch.cat([FEATURES, torch.eye(5)[:1]]), [0, 1, 1, 0, 0], EDGES)
    assert (extra["exact_nodes"], extra["exact_graph"]) == (1, 0)
    assert extra["feature_f1"] < 1
    assert score(FEATURES[:0], LABELS[:0], None)["feature_f1"] == 0


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ((FEATURES, LABELS[:, None], EDGES), "one label a node"),
        ((FEATURES, LABELS, EDGES.T), "two rows"),
        ((FEATURES, LABELS, EDGES - 1), "0 to 3"),
        ((FEATURES, LABELS, EDGES + 1), "0 to 3"),
        ((FEATURES[:0], LABELS[:0], EDGES[:, :0]), "no nodes"),
    ],
)
def test_a_malformed_truth_is_refused(truth, cause):
    with pytest.raises(InputError, match=cause):
        score_graph(Reconstruction(FEATURES, LABELS, "test", 0.0, EDGES, {}), *truth)


def test_sparse_features_score_as_dense_ones():
    found = Reconstruction(FEATURES, LABELS, "test", 0.0, EDGES, {})
    assert score_graph(found, FEATURES.to_sparse(), LABELS, EDGES) == score(FEATURES, LABELS, EDGES)


def test_the_picture_gives_every_class_its_own_colour():
    assert len({_colour(label) for label in [-100, *range(70)]}) == 71
