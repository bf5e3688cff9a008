import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from federations import TOP_K_WITH_FEEDBACK, weights_of
from scipy.sparse.csgraph import shortest_path
from torch.nn.functional import cross_entropy

import scenarios
from harness import (
    COMPRESSORS,
    FederationConfig,
    GraphInput,
    InputError,
    LocalTraining,
    Observation,
)
from harness.data.dataset import DATASETS
from harness.federation.federation import Federation
from harness.federation.strategies import STRATEGIES
from harness.modalities.graphs.examples import GraphExamples
from harness.tasks.task import IGNORED
from harness.training.optimizers import OPTIMIZERS
from scenarios.runs.captures import load_truth

GRAPH = {"name": "generated-graph", "size": 60, "classes": 3, "words": 24, "words_per_node": 5}
NOISE = [{"name": "clip"}, {"name": "noise"}]


def small(**settings):
    defaults = {"dataset": GRAPH, "clients": 3, "rounds": 2, "model": {"heads": 2, "hidden": 4}}
    return FederationConfig(**defaults | settings)


def test_a_batch_keeps_the_graph_and_masks_the_other_labels():
    features, edges = torch.rand(4, 3), torch.tensor([[0, 1], [1, 3]])
    examples = GraphExamples.of(features, edges, torch.tensor([2, IGNORED, 0, 1]))
    graph, targets = examples.subset(torch.tensor([2, 0])).batch(slice(1))
    assert len(examples) == 3
    assert targets.tolist() == [IGNORED, IGNORED, IGNORED, 1]
    assert sorted(graph.keys()) == ["edge_index", "x"]
    assert torch.equal(graph.x, features)
    assert examples.description().model_dump() == {"num_features": 3}
    with pytest.raises(InputError, match="no labelled node"):
        examples.batch(slice(0))


def test_a_replay_is_differentiable_by_the_features():
    federation = Federation(small(model={"dropout": 0, "heads": 2, "hidden": 2}))
    model, examples = federation.new_model().double(), federation.draw(0, 1)
    training = LocalTraining(batch_size=None, epochs=2)
    features, direction = examples.features.double(), torch.randn(examples.features.shape).double()

    def size(x):
        update = training.replay(model, replace(examples, features=x))
        return sum(tensor.square().sum() for tensor in update.values())

    (gradient,) = torch.autograd.grad(size(features.requires_grad_()), features)
    difference = (size(features + 1e-6 * direction) - size(features - 1e-6 * direction)) / 2e-6
    assert (gradient * direction).sum().item() == pytest.approx(difference.item(), rel=1e-5)


@pytest.mark.parametrize(
    "partition", ["metis", "iid", "dirichlet", "shards", {"name": "neighbourhood", "nodes": 25}]
)
def test_clients_hold_induced_subgraphs_and_cut_edges_are_counted(partition):
    federation = Federation(small(partition=partition))
    graph, kept = federation.data, set()
    edges = set(map(tuple, graph.edge_index.T.tolist()))
    for rows in federation.shards:
        truth = graph.shard(torch.from_numpy(rows)).truth()
        own = set(map(tuple, rows[truth["edge_index"].numpy()].T.tolist()))
        assert own == {(a, b) for a, b in edges if a in rows and b in rows}
        assert torch.equal(truth["inputs"], graph.features[rows])
        assert torch.equal(truth["labels"] != IGNORED, graph.train[rows])
        kept |= own
    holders = np.bincount(np.concatenate(federation.shards), minlength=60)
    assert graph.partition_facts(federation.shards) == {
        "edges": len(edges) // 2,
        "cut_edges": len(edges - kept) // 2,
        "nodes": 60,
        "held_nodes": (holders > 0).sum(),
        "shared_nodes": (holders > 1).sum(),
    }
    assert isinstance(partition, dict) or (holders == 1).all()


def test_a_neighbourhood_holds_the_nodes_nearest_to_a_training_node():
    federation = Federation(small(partition={"name": "neighbourhood", "nodes": 9}, clients=8))
    distances = shortest_path(federation.data.adjacency().toarray(), unweighted=True)
    for rows in federation.shards:
        assert any(
            len(rows) == min(9, np.isfinite(hops).sum())
            and hops[rows].max() <= np.delete(hops, rows).min()
            for hops in distances[rows[federation.data.train.numpy()[rows]]]
        )


def test_a_round_is_one_gradient_step_on_the_graph_without_its_cut_edges(tmp_path):
    from torch_geometric.data import Data

    training = {"optimizer": {"weight_decay": 0, "learning_rate": 0.5}}
    config = small(rounds=1, model={"dropout": 0}, training=training, clients=20)
    federation = Federation(config)
    assert len(federation.active) < 20
    graph, model = federation.data, federation.new_model()
    owner = torch.empty(60)
    for client, rows in enumerate(federation.shards):
        owner[rows] = client
    edges = graph.edge_index[:, owner[graph.edge_index[0]] == owner[graph.edge_index[1]]]
    logits = model(Data(x=graph.features, edge_index=edges))
    cross_entropy(logits[graph.train], graph.labels[graph.train]).backward()
    weights = weights_of(scenarios.federate(config, tmp_path))
    for name, start in model.named_parameters():
        torch.testing.assert_close(weights[name], start.detach() - 0.5 * start.grad)


VARIANTS = {
    **{name: {"training": {"optimizer": name}} for name in OPTIMIZERS},
    **{name: {"compressor": name} for name in COMPRESSORS},
    **{name: {"strategy": name} for name in STRATEGIES if name != "fedbn"},  # It needs BatchNorm.
    "noise": {"defences": NOISE},
    "batches": {"training": {"batch_size": 2, "epochs": 2}, "max_examples": 3},
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_component_trains_on_a_graph(tmp_path, name):
    config = small(rounds=1, **VARIANTS[name])
    run = scenarios.federate(config, tmp_path)
    (row,), start = run.rounds(), Federation(config).new_model().state_dict()
    assert (row["clients"], row["failures"]) == (3, {})
    assert row["loss"] > 0
    assert not torch.equal(weights_of(run)["conv1.lin.weight"], start["conv1.lin.weight"])
    assert ("personal_accuracy" in row) == (name in ("per-fedavg", "reptile", "ditto", "fedper"))


def test_dp_sgd_runs_and_claims_no_epsilon(tmp_path):
    config = small(training={"rule": "dp-sgd", "batch_size": 1})
    row = scenarios.federate(config, tmp_path).rounds()[-1]
    assert (row["failures"], row["epsilon"]) == ({}, None)
    assert "neighbours" in row["no_epsilon"]


def test_the_report_limits_epsilon_where_neighbourhoods_overlap(tmp_path):
    run = scenarios.federate(small(partition="neighbourhood", defences=NOISE), tmp_path)
    assert run.rounds()[-1]["privacy_unit"] == "client"
    assert "does not cover a node" in scenarios.write_report(run).read_text(encoding="utf-8")


def test_a_captured_message_replays_from_its_truth(tmp_path):
    config = small(model={"dropout": 0}, capture={"rounds": [2]}, training={"epochs": 2})
    run = scenarios.federate(config, tmp_path)
    (file,) = run.observations()
    observation, (truth, _) = Observation.load(file), load_truth(run, file.stem)
    assert (observation.inputs, observation.labels) == (GraphInput(24), None)
    examples = GraphExamples.of(truth["inputs"], truth["edge_index"], truth["labels"])
    replayed = observation.training.replay(observation.model, examples)
    torch.testing.assert_close(replayed, observation.update)


def test_a_resumed_run_equals_an_unbroken_one_and_leaves_the_generator_alone(tmp_path):
    settings = {"training": {"optimizer": "adam"}, "keep_optimizer_state": True}
    settings |= TOP_K_WITH_FEEDBACK
    state = torch.get_rng_state()
    whole = scenarios.federate(small(rounds=3, **settings), tmp_path / "whole")
    first = scenarios.federate(small(rounds=1, **settings), tmp_path / "parts")
    stored = FederationConfig(**first.settings | {"rounds": 3})
    resumed = scenarios.federate(stored, first.path, resume=True)
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert resumed.rounds()[1:] == whole.rounds()[1:]
    # Round 1 was once the last, so it also scored each client.
    assert resumed.rounds()[0].items() > whole.rounds()[0].items()
    assert torch.equal(torch.get_rng_state(), state)


def test_a_graphs_defaults_lie_under_the_users_settings():
    usual = FederationConfig(dataset="cora")
    defaults = copy.deepcopy(usual.dataset.defaults)
    assert usual == FederationConfig(dataset="cora", model="GAT", training={"optimizer": "SGD"})
    slower = FederationConfig(dataset="cora", training={"optimizer": {"learning_rate": 0.3}})
    assert slower.training.optimizer.learning_rate == 0.3
    assert slower.training.optimizer.weight_decay == usual.training.optimizer.weight_decay > 0
    simple = FederationConfig(dataset="cora", training={"optimizer": {"optimizer": "simple"}})
    assert (simple.training.optimizer.weight_decay, simple.training.batch_size) == (0, None)
    assert usual.dataset.defaults == defaults
    assert FederationConfig(dataset="digits").training == LocalTraining()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "cnn"}, "'cnn' takes images"),
        ({"dataset": "digits", "model": "gat"}, "'gat' takes a graph"),
        ({"dataset": "digits", "model": "cnn", "partition": "metis"}, "not a graph"),
        ({"clients": 61}, "61 clients cannot share 60 nodes"),
        ({"clients": 13, "partition": "neighbourhood"}, "the graph has 12"),
        ({"dataset": GRAPH | {"labels": "some"}}, "dataset.labels"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Federation(small(**settings))


def test_the_command_learns_with_no_flags_but_the_dataset(tmp_path, command):
    printed = command("federate", "--dataset", "generated-graph", "--rounds", 12, "--out", tmp_path)
    last = scenarios.RunFolder(tmp_path).rounds()[-1]
    assert last["accuracy"] > 0.75
    assert 0 < last["cut_edges"] < last["edges"] / 3
    assert str(last["cut_edges"]) in printed
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"{last['cut_edges']:,} of {last['edges']:,} edges were cut" in report


@pytest.mark.parametrize("scale", [0.02, 50])
def test_the_defaults_learn_a_file_on_any_scale(tmp_path, scale):
    graph = DATASETS.build("generated-graph", size=150, classes=3, words=60).load(tmp_path)
    path = tmp_path / "graph.npz"
    np.savez(path, x=graph.features * scale, y=graph.labels, edge_index=graph.edge_index)
    run = scenarios.federate(FederationConfig(dataset=path, clients=3, rounds=10), tmp_path / "run")
    assert run.rounds()[-1]["accuracy"] > 0.7


def test_only_unscaled_binary_words_are_plainly_averaged():
    datasets = "cora", "citeseer", "pubmed", {"name": "cora", "normalise": True}
    names = [type(FederationConfig(dataset=dataset).strategy).__name__ for dataset in datasets]
    assert names == ["FedAvg", "FedAvg", "FedAdam", "FedAdam"]
