import pytest
import torch
from graph_victims import CLASSES, WORDS, Stack, observe, private_graph
from torch_geometric import nn as pyg

from attacks.attack import Budget
from attacks.graphs.client.evidence import read_evidence
from attacks.graphs.edges.neighbourhoods import settle
from attacks.graphs.effort import Effort
from harness.channel.channel import Channel
from harness.modalities.graphs.gat import GAT


def settled(model, graph, **options):
    seen = observe(model, *graph, **options)
    return settle(seen, read_evidence(seen), graph[0], Effort(Budget(None), 10))


def test_the_hidden_rows_give_the_edges_of_a_hub_without_any_label():
    features, labels, edge_index = private_graph(14)
    adjacency = torch.zeros(14, 14)
    adjacency[tuple(edge_index)] = 1
    adjacency[0, 1:] = adjacency[1:, 0] = 1
    found = settled(GAT(WORDS, CLASSES, dropout=0), (features, labels, adjacency.nonzero().T))
    assert found.adjacency.equal(adjacency)


@pytest.mark.parametrize(
    ("build", "channel"),
    [
        (lambda: Stack(pyg.GCNConv(WORDS, 32), pyg.GCNConv(32, 32)), None),
        (lambda: Stack(pyg.GATConv(WORDS, 8, 4), pyg.GATConv(32, CLASSES)), None),
        (lambda: GAT(WORDS, CLASSES, dropout=0), {"name": "topk", "ratio": 0.05}),
    ],
    ids=["rows depend on others' edges", "narrow second layer", "sparsified"],
)
def test_nothing_is_settled_where_the_span_cannot_tell(build, channel):
    found = settled(build(), private_graph(), channel=Channel(compressor=channel or "dense"))
    assert not found.nodes.any()
