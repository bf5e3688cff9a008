import pytest
import torch
import torch.nn.functional as F
from graph_victims import CLASSES, WORDS, Stack, observe, observe_training, private_graph
from torch_geometric import nn as pyg

from attacks.attack import Budget
from attacks.effort import Effort
from attacks.graphs.client.evidence import read_evidence
from attacks.graphs.dense.kinks import SoftKinks
from attacks.graphs.dense.layers import UnsupportedModelError, Wiring, swap_layers
from attacks.graphs.dense.model import DenseModel, Guess, one_hot
from attacks.graphs.edges.attempts import Attempts, _mended
from attacks.graphs.edges.mismatch import SOLVED, Mismatch
from harness.modalities.graphs.gat import GAT
from harness.tasks.task import IGNORED
from harness.training.local import LocalTraining

LAYERS = [
    (pyg.GATConv, {"heads": 3}),
    (pyg.GATConv, {"heads": 2, "concat": False, "residual": True, "negative_slope": 0.5}),
    (pyg.GATConv, {"add_self_loops": False, "bias": False}),
    (pyg.GATConv, {"in_channels": (5, 5)}),
    (pyg.GATv2Conv, {"heads": 3}),
    (pyg.GATv2Conv, {"heads": 2, "share_weights": True, "concat": False, "residual": True}),
    (pyg.GATv2Conv, {"add_self_loops": False}),
    (pyg.GCNConv, {}),
    (pyg.GCNConv, {"improved": True}),
    (pyg.GCNConv, {"add_self_loops": False}),
    (pyg.GCNConv, {"normalize": False, "bias": False}),
    (pyg.SAGEConv, {}),
    (pyg.SAGEConv, {"aggr": "sum", "root_weight": False}),
    (pyg.SAGEConv, {"project": True, "normalize": True}),
]


def true_guess(labels, edge_index):
    adjacency = torch.zeros(len(labels), len(labels))
    adjacency[tuple(edge_index)] = 1
    return Guess(adjacency, one_hot(labels, CLASSES).float())


@pytest.mark.parametrize(("kind", "options"), LAYERS)
def test_a_dense_layer_equals_its_layer_in_outputs_and_gradients(kind, options):
    layer = kind(**{"in_channels": 5, "out_channels": 4, **options}).double()
    for weight in layer.parameters():
        torch.nn.init.normal_(weight)
    _, labels, edge_index = private_graph()
    x = torch.randn(len(labels) + 1, 5, dtype=torch.float64)  # The last node has no edge.
    adjacency = F.pad(true_guess(labels, edge_index).adjacency, (0, 1, 0, 1)).double()
    holder = torch.nn.ModuleList([layer])
    swap_layers(holder, Wiring(adjacency))

    results = []
    for module in (layer, holder[0]):
        out = module(x, edge_index)
        results.append([out, *torch.autograd.grad(out.sin().sum(), list(module.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("loss_fn", [F.cross_entropy, F.nll_loss])
def test_the_projected_gradient_is_the_clients_with_unlabelled_nodes(loss_fn):
    features, labels, edge_index = private_graph()
    labels[:2] = IGNORED
    seen = observe(GAT(WORDS, CLASSES, dropout=0), features, labels, edge_index, loss_fn)
    dense = DenseModel(seen, read_evidence(seen), features)
    made = dense.gradient(true_guess(labels, edge_index))
    made["conv1.lin.weight"] = made["conv1.lin.weight"] @ dense.entries["conv1.lin.weight"].basis.T
    torch.testing.assert_close(made, seen.update)


def test_the_dense_model_follows_steps_with_momentum_decay_and_a_proximal_pull():
    features, labels, edge_index = private_graph()
    optimizer = {"learning_rate": 0.5, "weight_decay": 0.01, "sgd_momentum": 0.5}
    training = LocalTraining(optimizer=optimizer, batch_size=None, epochs=3, proximal_mu=0.1)
    seen = observe_training(GAT(WORDS, CLASSES, dropout=0), training, features, labels, edge_index)
    mismatch = Mismatch(seen, read_evidence(seen), features)
    assert mismatch(true_guess(labels, edge_index)) < 1e-4


def test_faint_edges_and_wrong_labels_are_mended():
    features, labels, edge_index = private_graph()
    seen = observe(GAT(WORDS, CLASSES, dropout=0), features, labels, edge_index)
    truth, soft = true_guess(labels, edge_index), true_guess(labels, edge_index)
    soft.adjacency[0] = soft.adjacency[:, 0] = 0.4 * truth.adjacency[0]
    soft.targets[2:4] = 0.9 * soft.targets[2:4].roll(1, 1)
    mismatch = Mismatch(seen, read_evidence(seen), features)
    mended = _mended(mismatch, soft, soft.rounded())
    assert mismatch(mended) < SOLVED
    assert mended.adjacency.equal(truth.adjacency)
    assert mended.targets.equal(truth.targets)


def test_an_edge_and_a_node_that_leave_no_trace_are_pruned():
    features, labels, _ = private_graph(6)
    labels[1:] = IGNORED
    # Nodes 3 and 4 are both two hops from the only label, and node 5 has no edge.
    edges = torch.tensor([[0, 0, 1, 2, 3], [1, 2, 3, 4, 4]])
    edge_index = torch.cat([edges, edges.flip(0)], 1)
    seen = observe(GAT(WORDS, CLASSES, dropout=0), features, labels, edge_index)
    tries = Attempts(seen, read_evidence(seen), Effort(Budget(None), 1), seed=0)
    tries.run(features, "counts", true_guess(labels, edge_index))
    tries.prune()
    assert tries.verified
    assert tries.best.hard.adjacency.triu().nonzero().T.equal(edges[:, :4])
    assert len(tries.best.features) == 5


@pytest.mark.parametrize("bend", [F.relu, torch.relu, torch.nn.ReLU(True), torch.nn.LeakyReLU(0.3)])
def test_soft_kinks_round_the_corner_and_keep_the_ends(bend):
    x = torch.tensor([[-1.0, 0.0, 1.0]])
    with SoftKinks(0.1):
        soft = bend(x.clone())
    assert soft[0, 1] > 0.01
    torch.testing.assert_close(soft[:, ::2], bend(x.clone())[:, ::2])


def test_a_forward_that_uses_the_edges_itself_has_no_dense_form():
    class ByDegree(Stack):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) * (1 + edge_index.shape[1])

    graph = private_graph()
    seen = observe(ByDegree(pyg.GCNConv(WORDS, 16), pyg.GCNConv(16, CLASSES)), *graph)
    with pytest.raises(UnsupportedModelError, match="uses edge_index outside"):
        DenseModel(seen, read_evidence(seen), graph[0])
