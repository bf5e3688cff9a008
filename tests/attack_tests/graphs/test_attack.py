import copy
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from graph_victims import (
    CLASSES,
    WORDS,
    Stack,
    assert_exact,
    observe,
    observe_training,
    private_graph,
)
from torch import nn
from torch_geometric import nn as pyg

from attacks import GraphRecovery, invert, score_graph
from attacks.graphs.client.verification import Verifier
from harness.channel.channel import Channel
from harness.core.errors import InputError
from harness.data.dataset import DATASETS
from harness.modalities.graphs.gat import GAT
from harness.modalities.graphs.inputs import GraphInput
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation
from harness.tasks.task import IGNORED
from harness.training.local import LocalTraining

BRIEF = GraphRecovery(work=0.6)


def gat():
    return GAT(WORDS, CLASSES, dropout=0)


def test_one_gradient_gives_the_whole_graph_and_says_so():
    graph = private_graph(10)
    found = invert(observe(gat(), *graph))
    assert_exact(found, graph)
    details = json.loads(json.dumps(found.details, allow_nan=False))
    assert (details["nodes"], details["rank"], details["skipped"]) == (10, 10, {})
    assert details["ambiguous_labels"] == []
    assert details["class_counts"] == graph[1].bincount(minlength=CLASSES).tolist()
    assert details["words_in_use"] == graph[0].any(0).nonzero()[:, 0].tolist()
    assert torch.tensor(details["edge_scores"]).shape == (10, 10)


@pytest.mark.parametrize(
    "build",
    [
        lambda: Stack(pyg.GCNConv(WORDS, 32, cached=True), pyg.GCNConv(32, CLASSES)),
        lambda: Stack(pyg.SAGEConv(WORDS, 32), pyg.SAGEConv(32, CLASSES), nn.ReLU(inplace=True)),
        lambda: Stack(pyg.GATv2Conv(WORDS, 8, 4), pyg.GATv2Conv(32, CLASSES), F.elu),
        lambda: Stack(
            pyg.GATConv(WORDS, 8, 4),
            pyg.SAGEConv(32, CLASSES),
            nn.Sequential(nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 32)),
        ),
    ],
    ids=["gcn", "sage", "gatv2", "mixed"],
)
def test_a_users_own_stack(build):
    graph = private_graph()
    assert_exact(invert(observe(build(), *graph)), graph)


@pytest.mark.parametrize(
    "oddity", ["normalised", "counts", "equal nodes", "nested words", "isolated", "unlabelled"]
)
def test_odd_graphs(oddity):
    features, labels, edge_index = private_graph()
    if oddity == "normalised":
        features /= features.sum(1, keepdim=True)
    elif oddity == "counts":
        features *= torch.randint(1, 3, features.shape)
    elif oddity == "equal nodes":
        features[4] = features[1]
    elif oddity == "nested words":
        features[4] = features[1] * (features[1].cumsum(0) <= 3)
    elif oddity == "isolated":
        edge_index = edge_index[:, (edge_index != 0).all(0)]
    else:
        labels[::3] = IGNORED
    graph = features, labels, edge_index
    assert_exact(invert(observe(gat(), *graph)), graph)


def test_local_steps_with_weight_decay_are_verified():
    graph = private_graph()
    optimizer = {"learning_rate": 0.5, "weight_decay": 1e-3}
    training = LocalTraining(optimizer=optimizer, batch_size=None, epochs=3)
    assert_exact(invert(observe_training(gat(), training, *graph)), graph)


@pytest.mark.parametrize("rate", [1e-4, 1e-5, 1e-6])
def test_a_tiny_step_does_not_verify_a_wrong_graph(rate):
    features, labels, edge_index = graph = private_graph()
    training = LocalTraining(optimizer={"learning_rate": rate}, batch_size=None)
    verifier = Verifier(observe_training(gat(), training, *graph))
    assert verifier(features, edge_index, labels) <= verifier.tolerance
    assert verifier(1.02 * features, edge_index, labels) > verifier.tolerance
    assert verifier(features, edge_index[:, :0], labels) > verifier.tolerance


@pytest.mark.parametrize(("labels", "ambiguous"), [([0, 1], [0, 1]), ([1, 1], [])])
def test_labels_that_the_update_leaves_open_are_named(labels, ambiguous):
    torch.manual_seed(0)
    features, _, _ = private_graph()
    pair = features[:2], torch.tensor(labels), torch.tensor([[0, 1], [1, 0]])
    model = Stack(pyg.GATConv(WORDS, 8, 4), pyg.GCNConv(32, CLASSES), F.elu)
    verifier = Verifier(observe(model, *pair))
    assert verifier.ambiguous_labels(pair[0], pair[2], pair[1]) == ambiguous


def test_a_layer_that_caches_features_is_read_without_its_cache():
    graph = private_graph()
    model = Stack(pyg.SGConv(WORDS, 32, cached=True), pyg.GCNConv(32, CLASSES))
    with pytest.warns(UserWarning, match="a SGConv"):
        found = invert(observe(model, *graph))
    assert score_graph(found, *graph)["exact_nodes"] == 1


def test_a_forward_with_optional_extras_takes_data():
    class Open(GAT):
        def forward(self, data, *_):
            return super().forward(data)

    graph = private_graph(4)
    found = invert(observe(Open(WORDS, CLASSES, dropout=0), *graph), method=BRIEF)
    assert score_graph(found, *graph)["exact_nodes"] == 1


def test_a_clipped_gradient_with_granted_labels():
    graph = private_graph()
    channel = Channel(defences=[{"name": "clip", "norm": 0.01}])
    assert_exact(invert(observe(gat(), *graph, channel=channel, labels=graph[1])), graph)


def test_too_few_granted_labels_are_refused():
    graph = private_graph()
    with pytest.raises(InputError, match="5 labels are granted, and the update shows at least 7"):
        invert(observe(gat(), *graph, labels=graph[1][:5]))


def test_too_few_granted_labels_are_used_and_named_where_the_rank_proves_nothing():
    graph, granted = private_graph(), torch.tensor([3, 3])
    seen = observe(GAT(WORDS, CLASSES), *graph, labels=granted)
    with pytest.warns(UserWarning, match="2 labels are granted, one a node, but 7 nodes"):
        found = invert(seen, method=GraphRecovery(work=0.1))
    assert found.labels[found.labels != IGNORED].equal(granted)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_an_adaptive_optimizer_gives_the_words_and_refuses_edges(name):
    graph = private_graph()
    optimizer = {"optimizer": name, "weight_decay": 1e-3}
    seen = observe_training(gat(), LocalTraining(optimizer=optimizer, batch_size=None), *graph)
    with pytest.warns(UserWarning, match=f"'{name}' rescales"):
        found = invert(seen, method=BRIEF)
    assert (found.edge_index, found.details["verified"]) == (None, False)
    assert name in found.details["skipped"]["edges"]
    assert found.details["words_in_use"] == graph[0].any(0).nonzero()[:, 0].tolist()


def test_directed_edges_come_back_with_their_direction_and_verify_no_other_way():
    features, labels, both_ways = private_graph(5)
    edge_index = both_ways[:, :-2]
    seen = observe(gat(), features, labels, edge_index)
    found = invert(seen)
    matches = torch.tensor(score_graph(found, features, labels, edge_index)["matches"])
    assert found.details["verified"]
    assert sorted(found.edge_index.T.tolist()) == sorted(matches[edge_index].T.tolist())
    verifier = Verifier(seen)
    for wrong in (both_ways, edge_index.flip(0)):
        assert verifier(features, wrong, labels) > verifier.tolerance


def test_top_k_that_cuts_into_the_words_in_use_still_gives_the_graph():
    graph = private_graph()
    seen = observe(gat(), *graph, channel=Channel(compressor={"name": "topk", "ratio": 0.3}))
    assert (seen.update["conv1.lin.weight"][:, graph[0].any(0)] == 0).float().mean() > 0.3
    assert_exact(invert(seen), graph)


def test_dropout_leaves_the_features_and_is_never_verified():
    graph = private_graph()
    found = invert(observe(GAT(WORDS, CLASSES), *graph), method=BRIEF)
    scores = score_graph(found, *graph)
    assert (scores["exact_nodes"], found.details["verified"]) == (1, False)
    assert scores["edge_f1"] > 0.9


@pytest.mark.parametrize("nested_words", [False, True])
def test_dropout_still_gives_the_whole_graph(nested_words):
    features, labels, edge_index = private_graph(10)
    if nested_words:
        features[4] = features[1] * (features[1].cumsum(0) <= 3)
    found = invert(observe(GAT(WORDS, CLASSES), features, labels, edge_index))
    assert score_graph(found, features, labels, edge_index)["exact_graph"] == 1


def test_continuous_features_are_fitted_in_their_span():
    _, *rest = private_graph()
    features = torch.randn(7, WORDS)
    found = invert(observe(gat(), features, *rest), method=BRIEF)
    assert "fitted" in found.details["skipped"]["sparse features"]
    assert torch.linalg.matrix_rank(torch.cat([features, found.inputs]), rtol=1e-3) == 7


@pytest.mark.parametrize(
    ("layer", "cause"),
    [(pyg.GraphConv, "a GraphConv"), (lambda *sizes: pyg.SAGEConv(*sizes, aggr="max"), "'max'")],
)
def test_another_layer_gives_features_and_refuses_edges(layer, cause):
    graph = private_graph()
    with pytest.warns(UserWarning, match=cause):
        found = invert(observe(Stack(pyg.SAGEConv(WORDS, 32), layer(32, CLASSES)), *graph))
    assert cause in found.details["skipped"]["edges"]
    assert found.edge_index is None
    assert score_graph(found, *graph)["exact_nodes"] == 1


def test_overwhelming_noise_gives_no_nodes():
    channel = Channel(defences=[{"name": "noise", "std": 10}])
    found = invert(observe(gat(), *private_graph(), channel=channel))
    assert found.inputs.shape == (0, WORDS)
    assert "noise" in found.details["skipped"]["edges"]


@pytest.mark.parametrize("method", ["graph-recovery", "graph-matching"])
def test_an_attack_repeats_and_changes_nothing(method):
    seen = observe(GAT(WORDS, CLASSES), *private_graph())
    before, state = copy.deepcopy(seen), torch.get_rng_state()
    first, second = (invert(seen, method={"name": method, "work": 0.2}) for _ in range(2))
    assert first.details == second.details
    assert first.inputs.equal(second.inputs)
    assert torch.get_rng_state().equal(state)
    assert (repr(seen.model), seen.model.training) == (repr(before.model), True)
    torch.testing.assert_close(seen.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(seen.update, before.update, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["graph-recovery", "graph-matching"])
def test_an_interruption_returns_the_best_so_far(method):
    calls = iter(range(15))

    def progress(_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    found = invert(observe(GAT(WORDS, CLASSES), *private_graph()), method=method, progress=progress)
    assert found.details["interrupted"]
    assert len(found.inputs) == 7
    assert found.edge_index is not None


def test_the_baseline_beats_chance():
    graph = private_graph()
    method = {"name": "graph-matching", "nodes": 7, "work": 1}
    scores = score_graph(invert(observe(gat(), *graph), method=method), *graph)
    assert scores["feature_f1"] > 2 * scores["baseline_feature_f1"]


def test_bad_observations_are_refused():
    model = gat()
    seen = observe(model, *private_graph())
    zeros = {name: 0 * tensor for name, tensor in seen.update.items()}
    last = {name: tensor for name, tensor in seen.update.items() if "conv2" in name}
    for gradient, inputs, labels, cause in [
        (seen.update, GraphInput(WORDS + 1), None, "161 features"),
        (seen.update, ImageInput((1, 2, 2)), None, "takes none"),
        (seen.update, seen.inputs, torch.tensor([9]), "granted labels"),
        (zeros, seen.inputs, None, "all zeros"),
        (last, seen.inputs, None, "no linear layer"),
    ]:
        bad = Observation.from_gradient(model, gradient, inputs, labels=labels)
        with pytest.raises(InputError, match=cause):
            invert(bad, method="graph-recovery")


def test_a_cora_neighbourhood(public_data):
    cora = DATASETS.build("cora").load(public_data("Cora").parent)
    rows = torch.from_numpy(cora.adjacency()[[4]].indices).long()
    rows = torch.cat([rows, torch.tensor([4])])
    graph = cora.features[rows], cora.labels[rows], cora.shard(rows).edge_index
    found = invert(observe(GAT(1433, 7, dropout=0), *graph))
    scores = score_graph(found, *graph)
    assert (scores["exact_nodes"], scores["edge_f1"], found.details["verified"]) == (1, 1, True)


def test_importing_attacks_leaves_pyg_unloaded():
    code = "import sys, attacks; sys.exit('torch_geometric' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_an_update_that_needs_no_node_falls_back_to_its_span(monkeypatch):
    monkeypatch.setattr("attacks.graphs.nodes.features.sparse_basis", lambda *_: None)
    monkeypatch.setattr("attacks.graphs.nodes.features.peel", lambda columns, _: (columns[:0], 1))
    features, labels, edges = private_graph()
    observation = observe(GAT(WORDS, CLASSES).eval(), features, labels, edges)
    found = invert(observation, method={"name": "graph-recovery", "work": 0.1})
    assert (found.details["feature_route"], len(found.inputs)) == ("span", len(features))
