from dataclasses import replace

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from harness import InputError
from harness.core.storage import read_json
from harness.data.dataset import DATASETS
from harness.modalities.graphs.gat import GAT
from meta.algorithms.tasks import take
from scenarios.fewshot.algorithms import ALGORITHMS
from scenarios.fewshot.baseline import fine_tuning_baseline
from scenarios.fewshot.config import MamlConfig
from scenarios.fewshot.experiment import Experiment
from scenarios.fewshot.neighbourhoods import Neighbourhoods
from scenarios.fewshot.node_network import AtNodes, NodeGAT
from scenarios.fewshot.sources.episodes import split_classes
from scenarios.fewshot.sources.nodes import NodeEpisodes
from scenarios.fewshot.tasks import SPLITS, TaskShape

GRAPH = {"name": "generated-graph", "size": 140, "words": 70}


def small(**settings):
    dataset = {"name": "graph", "graph": GRAPH, "pretraining_epochs": [1, 3]}
    defaults = {"dataset": dataset, "validation_tasks": 3, "test_tasks": 4}
    return MamlConfig(**defaults | settings)


@pytest.fixture
def numbered(tmp_path):
    """A graph whose first feature tells which node it is, and its tasks."""
    graph = DATASETS.resolve(GRAPH).load(tmp_path)
    graph = replace(graph, features=torch.cat([torch.arange(140.0)[:, None], graph.features], 1))
    members = {str(label): (graph.labels == label).nonzero()[:, 0] for label in range(7)}
    return graph, NodeEpisodes(graph, split_classes(members, 2, 2, 0), TaskShape(2, 3, 4, 5))


def in_float64(config):
    experiment = Experiment(config)
    tasks = experiment.tasks
    graph = replace(tasks._graph, features=tasks._graph.features.double())
    experiment.tasks = NodeEpisodes(graph, tasks._classes, config.task_shape)
    experiment.learner.double()
    return experiment


def nodes_of(inputs):
    return inputs.x[inputs.nodes, 0].long()


def test_tasks_keep_classes_and_nodes_apart(numbered):
    graph, tasks = numbered
    seen = {split: set() for split in SPLITS}
    for split in SPLITS:
        for support, query in zip(*tasks.sample(split, 20, torch.Generator()), strict=True):
            nodes = torch.cat([nodes_of(support[0]), nodes_of(query[0])])
            targets = torch.cat([support[1], query[1]])
            assert len(nodes.unique()) == (14 if split == "train" else 16)
            assert support[1].tolist() == [0, 0, 0, 1, 1, 1]
            assert len(set(zip(graph.labels[nodes].tolist(), targets.tolist(), strict=True))) == 2
            assert sorted(query[0].keys()) == ["edge_index", "nodes", "x"]
            seen[split] |= set(graph.labels[nodes].tolist())
    assert [len(classes) for classes in seen.values()] == [3, 2, 2]
    assert len(set.union(*seen.values())) == 7
    assert set(graph.labels[nodes_of(tasks.training_nodes()[0])].tolist()) == seen["train"]


def test_a_tasks_subgraph_gives_the_logits_of_the_whole_graph(numbered):
    graph, tasks = numbered
    gat = GAT(71, 2).eval()
    whole = gat(Data(x=graph.features, edge_index=graph.edge_index))
    for inputs, _ in tasks.sample("test", 5, torch.Generator())[0]:
        assert len(inputs.x) < 140
        torch.testing.assert_close(AtNodes(gat.conv1, gat.conv2)(inputs), whole[nodes_of(inputs)])


@pytest.mark.parametrize(
    ("algorithm", "words"), [*((name, 70) for name in ALGORITHMS), ("maml", 700), ("anil", 700)]
)
def test_a_batch_of_tasks_has_the_meta_gradient_of_a_loop_through_pyg(algorithm, words):
    dataset = {"name": "graph", "graph": GRAPH | {"words": words}}
    config = small(
        dataset=dataset, algorithm=algorithm, steps=2, inner_lr=0.5, model={"dropout": 0}
    )
    batched, looped = in_float64(config), in_float64(config)
    with torch.no_grad():  # A head of zeros would hide its attention.
        for weight in batched.learner.model.head.parameters():
            weight.normal_(std=0.3)
    looped.learner.load_state_dict(batched.learner.state_dict())
    torch.testing.assert_close(
        batched.learner.backward(*batched.batch("train", 3, 0)),
        looped.learner.backward(*looped.sample("train", 3, 0)),
    )
    assert batched.learner.vectorized
    assert (batched.batch("train", 1, 0)[0][0].columns is None) == (words == 70)
    assert batched.learner.model.encoder.lin.weight.grad.any()
    ours, theirs = ({n: p.grad for n, p in e.learner.named_parameters()} for e in (batched, looped))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("head", ["attention", "linear"])
@pytest.mark.parametrize("nonzeros", [3, 40], ids=["sparse", "dense"])
def test_neighbourhoods_give_the_logits_and_gradients_of_pyg_on_the_whole_graph(head, nonzeros):
    features = torch.zeros(30, 64).scatter(1, torch.randint(64, (30, nonzeros)), 1.0)
    features = features.double() * 30 * torch.randn(30, 64)
    features[3] = 0
    # One-way edges, a repeated one, a self-loop, and the nodes 25 to 29 without any.
    edges = torch.cat([torch.randint(25, (2, 60)), torch.tensor([[1, 1, 2], [2, 2, 2]])], 1)
    sets = torch.tensor([[2, 3, 29], [27, 26, 25], [7, 1, 2]])
    model = NodeGAT(head=head).build((64,), 2).double().eval()
    weights = [torch.nn.init.normal_(weight) for weight in model.parameters()]
    stacked = Neighbourhoods(features, edges).around(sets)
    assert (stacked.columns is None) == (nonzeros == 40)
    ours = torch.stack([model(take(stacked, task)) for task in range(3)])
    theirs = model(Data(x=features, edge_index=edges, nodes=sets.flatten())).view(3, 3, 2)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), weights) for x in (ours, theirs)))


def test_tasks_are_not_padded_to_the_size_of_one_that_meets_a_hub():
    spokes = torch.stack([torch.arange(100, 4000), torch.zeros(3900, dtype=torch.int64)])
    neighbourhoods = Neighbourhoods(torch.ones(4000, 100), spokes)
    assert neighbourhoods.around(torch.arange(50)[:, None]) is None
    assert neighbourhoods.around(torch.arange(1, 51)[:, None]).features.shape == (50, 1, 100)


def test_a_batch_runs_the_model_as_often_as_one_task_does():
    experiment, calls = Experiment(small()), []
    experiment.learner.model.register_forward_hook(lambda *_: calls.append(1))
    experiment.learner.backward(*experiment.batch("train", 4, 0))
    assert len(calls) == 2


def test_proto_maml_brings_a_linear_head_and_other_runs_store_no_new_setting():
    config = small(algorithm="proto-maml", model={"name": "gat", "hidden": 4})
    assert (config.model.head, config.model.hidden) == ("linear", 4)
    assert MamlConfig(**config.model_dump(mode="json")) == config
    stored = small().model_dump(mode="json")["model"]
    assert stored == {"name": "gat", "hidden": 8, "heads": 8, "dropout": 0.4}


def test_the_baseline_owes_nothing_to_meta_training_and_leaves_the_generator_alone():
    experiment = Experiment(small())
    state, first = torch.get_rng_state(), fine_tuning_baseline(experiment)
    assert torch.equal(torch.get_rng_state(), state)
    for weight in experiment.learner.parameters():
        torch.nn.init.ones_(weight)
    assert fine_tuning_baseline(experiment) == first
    assert all((weight == 1).all() for weight in experiment.learner.parameters())


def test_without_training_the_baseline_and_the_learner_score_alike():
    experiment = Experiment(
        small(dataset={"name": "graph", "graph": GRAPH, "pretraining_epochs": [0]})
    )
    assert fine_tuning_baseline(experiment)["baseline"]["test"] == experiment.evaluate("test", 4, 1)


def test_the_command_shows_both_methods_with_intervals(tmp_path, command):
    settings = ["validation_tasks=5", "test_tasks=20", "dataset.pretraining_epochs=[2, 5]"]
    flags = [word for setting in settings for word in ("--set", setting)]
    printed = command(
        "maml", "--dataset", "generated-graph", "--iterations", 5, "--out", tmp_path, *flags
    )
    results = read_json(tmp_path / "results.json")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    for scores in (results["test"], results["baseline"]["test"]):
        assert scores["accuracy"] - scores["accuracy_ci95"] > 0.5
        shown = f"{scores['accuracy']:.2%} ± {scores['accuracy_ci95']:.2%}"
        assert shown in printed
        assert shown in report
    assert "fine-tuning" in printed
    assert "A generated graph" in report


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ways": 3}, "7 classes, and 3-way tasks need 9"),
        ({"shots": 15}, "has 20 nodes, and a task needs 25"),
        ({"model": "mlp"}, "need 'gat'"),
        ({"dataset": "sinusoids", "model": "gat"}, "takes no others"),
        ({"algorithm": "proto-maml", "model": {"head": "attention"}}, "needs a linear head"),
        ({"algorithm": "proto-maml", "dataset": "sinusoids"}, "needs classes"),
        ({"compile": True}, "shape of its own"),
        ({"dataset": {"name": "graph", "graph": "digits"}}, "not a graph"),
        ({"dataset": {"name": "graph", "graph": GRAPH | {"labels": "all"}}}, "no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Experiment(small(**settings))


@pytest.mark.parametrize(
    "dataset",
    [
        "graph.npz",
        {"name": "graph.npz", "graph": {"directed": False}},
        {"name": "graph", "graph": "graph.npz"},
    ],
)
def test_a_graph_file_is_found_in_the_runs_data_folder(tmp_path, dataset):
    np.savez(tmp_path / "graph.npz", x=np.eye(90, 4), y=np.arange(90) % 6, edges=[[0, 1]])
    config = MamlConfig(dataset=dataset, data=tmp_path)
    assert Experiment(config).tasks.input_shape == (4,)
    assert MamlConfig(**config.model_dump(mode="json")) == config


def test_a_named_graph_takes_its_own_settings():
    config = MamlConfig(dataset={"name": "cora", "split_seed": 2, "graph": {"normalise": True}})
    assert config.dataset.graph == DATASETS.build("cora", normalise=True)
    assert config.dataset.split_seed == 2
