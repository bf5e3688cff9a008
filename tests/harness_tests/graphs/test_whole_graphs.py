import pytest
import torch
from torch.nn.functional import elu
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, global_add_pool

import attacks
import scenarios
from harness import FederationConfig, InputError, Observation
from harness.data.dataset import DATASETS
from harness.federation.federation import Federation


def rings(count=40, target=lambda x: int(x.sum() > 0)):
    graphs = []
    for size in torch.randint(2, 7, (count,)).tolist():
        nodes, x = torch.arange(size), torch.randn(size, 2) + 2 * torch.randn(1).sign()
        edges = torch.stack([nodes, nodes.roll(1)])
        graphs.append(Data(x=x, edge_index=edges, edge_attr=torch.rand(size, 3), y=target(x)))
    return graphs


def test_a_batch_gives_what_pygs_layers_give_each_graph_alone():
    federation = Federation(FederationConfig(dataset=rings()))
    model, examples = federation.new_model(), federation.data.test_examples()
    convs = [GATConv(size, 8, heads=4, edge_dim=3) for size in (2, 32)]
    for conv, own in zip(convs, model.convs, strict=True):
        conv.load_state_dict(own.state_dict())
    batch, _ = examples.batch()
    assert "y" not in batch
    for graph, output in zip(examples.graphs, model(batch), strict=True):
        nodes = graph.x
        for conv in convs:
            nodes = elu(conv(nodes, graph.edge_index, graph.edge_attr))
        torch.testing.assert_close(output, model.head(global_add_pool(nodes, None))[0])


@pytest.mark.parametrize(
    ("task", "metric"), [("classification", "accuracy"), ("binary", "auc"), ("regression", "r2")]
)
def test_each_task_is_learned(tmp_path, task, metric):
    graphs = rings(target=lambda x: 1000 + x.sum()) if task == "regression" else rings()
    config = FederationConfig(dataset=graphs, task=task, clients=2, rounds=20, evaluate_every=20)
    assert scenarios.federate(config, tmp_path).rounds()[-1][metric] > 0.85


def test_dp_sgd_has_an_epsilon_and_its_message_is_captured_but_not_rebuilt(tmp_path):
    training = {"rule": "dp-sgd", "batch_size": 2}
    settings = {"clients": 2, "rounds": 1, "training": training, "capture": {"rounds": [1]}}
    run = scenarios.federate(FederationConfig(dataset=rings(15), **settings), tmp_path)
    assert 0 < run.rounds()[-1]["epsilon"] < 20
    assert run.rounds()[-1]["privacy_unit"] == "example"
    observation = Observation.load(run.observations()[0])
    assert observation.inputs.count == 6
    with pytest.raises(attacks.NotApplicableError, match="rebuilds whole graphs"):
        attacks.invert(observation)
    scenarios.audit(run)
    assert "does not apply" in scenarios.write_report(run).read_text()


def test_splits_are_stratified_disjoint_and_follow_their_seed(tmp_path):
    graphs = rings(50)
    for at, graph in enumerate(graphs):
        graph.y, graph.x[0, 0] = 7 * (at < 10), at
    tests = []
    for seed in (0, 0, 1):
        data = DATASETS.resolve({"name": graphs, "split_seed": seed}).load(tmp_path)
        train, test = ([int(g.x[0, 0]) for g in part.graphs] for part in (data.train, data.test))
        assert sorted(train + test) == list(range(50))
        assert (data.test.labels.bincount().tolist(), data.class_names) == ([8, 2], ["0", "7"])
        tests.append(test)
    assert tests[0] == tests[1] != tests[2]
    assert len(DATASETS.resolve((graphs[:47], graphs[47:])).load(tmp_path).test) == 3


def test_a_model_for_other_data_is_refused():
    with pytest.raises(InputError, match="takes images or rows"):
        Federation(FederationConfig(dataset=rings(), model="mlp"))


def test_listed_rows_are_counted_in_the_graphs_as_given():
    graphs = rings(30)
    for at, graph in enumerate(graphs):
        graph.x[0, 0] = at
    lists = [list(range(12)), list(range(12, 24))]
    federation = Federation(FederationConfig(dataset=graphs, partition=lists))
    tested = {int(graph.x[0, 0]) for graph in federation.data.test.graphs}
    for listed, rows in zip(lists, federation.shards, strict=True):
        held = federation.data.shard(torch.from_numpy(rows)).graphs
        assert {int(graph.x[0, 0]) for graph in held} == set(listed) - tested


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"y": None}, "graph 3 needs its target in y"),
        ({"y": 0.5}, 'task = "regression"'),
        ({"x": torch.ones(7, 5)}, "graph 3 has .* x of width 5"),
        ({"x": torch.full((7, 2), torch.nan)}, "NaN or an infinity in x"),
        ({"edge_index": torch.tensor([[0], [9]])}, "an edge outside"),
    ],
)
def test_a_bad_graph_is_named(tmp_path, change, cause):
    graphs = rings(10)
    graphs[3].update(change)
    with pytest.raises(InputError, match=cause):
        DATASETS.resolve(graphs).load(tmp_path)


def test_mutag_beats_its_commonest_class(public_data, tmp_path):
    dataset = {"name": public_data("MUTAG"), "split_seed": 1}
    config = FederationConfig(dataset=dataset, clients=2, rounds=50, evaluate_every=50)
    assert scenarios.federate(config, tmp_path).rounds()[-1]["accuracy"] > 0.72
