"""The graph classifier and its batches on the device, beside the same on the CPU."""

import numpy as np
import pytest
import torch
from graph_victims import private_graph
from torch_geometric.data import Data

from harness import ClusterBatches, GATClassifier


def test_cluster_batches_are_the_cpus_and_stay_on_the_device(device, tmp_path):
    features, labels, edges = private_graph(20)
    graph = Data(features, edges, torch.rand(edges.shape[1]), labels, names=np.arange(20))
    there = ClusterBatches(graph.clone().to(device), 4, 2, cache_dir=tmp_path)
    for own, expected in zip(there, ClusterBatches(graph, 4, 2), strict=True):
        assert own.names.tolist() == expected.names.tolist()
        for key in ("x", "y", "edge_index", "edge_attr", "n_id", "e_id"):
            assert own[key].device == device
            assert own[key].cpu().equal(expected[key])


@pytest.mark.parametrize("settings", [{}, {"parts": 4, "parts_per_batch": 2}])
def test_the_classifier_gives_the_cpus_probabilities(settings, device):
    features, labels, edges = private_graph(40)
    settings = settings | {"epochs": 5, "dropout": 0, "feature_dropout": 0, "random_state": 0}

    def fitted(place):
        x, y, e = (tensor.to(place) for tensor in (features, labels, edges))
        classifier = GATClassifier(**settings, device=place).fit(x, y, adj=e)
        return classifier, classifier.predict_proba(x, adj=e)

    classifier, found = fitted(device)
    assert {weight.device for weight in classifier.model_.parameters()} == {device}
    np.testing.assert_allclose(found, fitted("cpu")[1], atol=1e-4)


def test_the_classifiers_dropout_repeats_there(device):
    features, labels, edges = private_graph(40)
    classifier = GATClassifier(epochs=3, random_state=0, device=device)
    first, second = (classifier.fit(features, labels, adj=edges).history_ for _ in range(2))
    assert first[-1]["loss"] == pytest.approx(second[-1]["loss"], rel=1e-4)
