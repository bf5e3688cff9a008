import pytest
import torch
from graph_victims import CLASSES, WORDS, Stack, observe, private_graph
from torch_geometric import nn as pyg

from attacks.attack import Budget
from attacks.effort import Effort
from attacks.graphs.client.evidence import read_evidence
from attacks.graphs.dense.model import DenseModel
from attacks.graphs.edges.neighbourhoods import settle
from harness.channel.channel import Channel
from harness.modalities.graphs.gat import GAT


def settled(model, graph, **options):
    seen = observe(model, *graph, **options)
    return settle(DenseModel(seen, read_evidence(seen), graph[0]), Effort(Budget(None), 10))


def test_the_hidden_rows_give_the_edges_of_a_hub_without_any_label():
    features, labels, edge_index = private_graph(14)
    adjacency = torch.zeros(14, 14)
    adjacency[tuple(edge_index)] = 1
    adjacency[0, 1:] = adjacency[1:, 0] = 1
    found = settled(GAT(WORDS, CLASSES, dropout=0), (features, labels, adjacency.nonzero().T))
    assert found.adjacency.equal(adjacency)


def test_under_dropout_the_hidden_rows_give_the_edges_and_the_masks():
    features, _, edge_index = graph = private_graph(12)
    model, used = GAT(WORDS, CLASSES), []
    model.conv1.register_edge_update_forward_hook(lambda _, given, weights: used.append(weights))
    found = settled(model, graph)
    sources, targets = torch.cat([edge_index, torch.arange(len(features)).expand(2, -1)], 1)
    assert sorted(found.adjacency.nonzero().tolist()) == sorted(edge_index.T.tolist())
    known = found.nodes[targets]
    assert found.nodes.sum() >= 10
    assert (found.masks["conv1"][:, targets, sources] > 0).T[known].equal(used[0][known] > 0)


@pytest.mark.parametrize(
    ("build", "channel"),
    [
        (lambda: Stack(pyg.GCNConv(WORDS, 32), pyg.GCNConv(32, 32)), None),
        (lambda: Stack(pyg.GATConv(WORDS, 8, 4), pyg.GATConv(32, CLASSES)), None),
        (lambda: GAT(WORDS, CLASSES, dropout=0), {"name": "topk", "ratio": 0.05}),
        (lambda: Stack(pyg.GATConv(WORDS, 64, 3, False, dropout=0.5), pyg.GATConv(64, 32)), None),
    ],
    ids=["rows depend on others' edges", "narrow second layer", "sparsified", "averaged heads"],
)
def test_nothing_is_settled_where_the_span_cannot_tell(build, channel):
    found = settled(build(), private_graph(), channel=Channel(compressor=channel or "dense"))
    assert not found.nodes.any()


@pytest.mark.parametrize("heads", [5, 8])
def test_dropout_after_the_hidden_rows_settles_the_edges_and_no_masks(heads):
    second = pyg.GATConv(64, CLASSES, heads, concat=False, dropout=0.5)
    graph = private_graph()
    found = settled(Stack(pyg.GATConv(WORDS, 8, 8), second, torch.nn.functional.elu), graph)
    assert sorted(found.adjacency.nonzero().tolist()) == sorted(graph[2].T.tolist())
    assert not found.masks
