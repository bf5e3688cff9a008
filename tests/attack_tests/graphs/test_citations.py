"""Generated graphs shaped like citation data other than Cora."""

import pytest
import torch
from graph_victims import assert_exact, observe, private_graph
from torch.nn.functional import normalize

from attacks import invert
from harness.modalities.graphs.gat import GAT
from harness.tasks.task import IGNORED

NODES = 8


def documents(words, each, classes):
    """0/1 rows in which some words are far commoner than others, labels and edges."""
    odds = 1 / (torch.arange(words) + 20.0)
    chosen = torch.multinomial(odds.expand(NODES, -1), each)
    features = torch.zeros(NODES, words).scatter_(1, chosen, 1)
    return features, torch.randint(classes, (NODES,)), private_graph(NODES)[2]


@pytest.mark.parametrize(
    ("oddity", "normalised"), [("blank", False), ("blank", True), ("duplicates", True)]
)
def test_like_citeseer(oddity, normalised):
    features, labels, edge_index = documents(3703, 32, 6)
    if oddity == "blank":
        features[3], labels[3] = 0, IGNORED
    else:
        features[3], labels[3] = features[2], labels[2]
    graph = normalize(features, p=1) if normalised else features, labels, edge_index
    assert_exact(invert(observe(GAT(3703, 6, dropout=0), *graph)), graph)


@pytest.mark.parametrize("scaling", ["unit sum", "fitted"])
def test_like_pubmed(scaling):
    features, labels, edge_index = documents(500, 50, 3)
    features *= torch.empty_like(features).geometric_(0.55) * torch.linspace(1, 4, 500)
    features = normalize(features, p=1)
    if scaling == "fitted":
        features *= 0.5 + 2 * torch.rand(NODES, 1)
    graph = features, labels, edge_index
    found = invert(observe(GAT(500, 3, dropout=0), *graph))
    assert_exact(found, graph)
    assert found.details["feature_scaling"] == scaling
