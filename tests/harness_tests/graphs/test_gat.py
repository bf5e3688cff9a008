import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from torch_geometric.data import Data
from torch_geometric.nn import GATConv

import meta
from harness import GAT, InputError
from harness.modalities.graphs.classifier.adjacency import incoming
from harness.modalities.graphs.classifier.receptive_field import ReceptiveField

CPU = torch.device("cpu")


@pytest.fixture
def graph():
    """Directed, with self loops, an empty feature row and nodes without edges."""
    x = torch.randn(40, 6, dtype=torch.float64) * (torch.rand(40, 6) < 0.5)
    x[3] = 0
    edges = torch.cat([torch.randint(37, (2, 70)), torch.tensor([[5], [5]])], dim=1)
    return Data(x=x, edge_index=edges.unique(dim=1))


def small_gat(**settings):
    model = GAT(6, 3, hidden=4, heads=2, negative_slope=0.3, **settings).double()
    for conv in (model.conv1, model.conv2):
        torch.nn.init.normal_(conv.bias)
    return model


def field_of(graph, nodes, form=np.asarray):
    return ReceptiveField(
        form(graph.x.numpy()), incoming(*graph.edge_index.numpy(), 40), nodes, CPU
    )


@pytest.mark.parametrize("feature_dropout", [0.0, 0.5])
def test_equals_two_pyg_layers_in_training(graph, feature_dropout):
    model = small_gat(feature_dropout=feature_dropout)
    first = GATConv(6, 4, 2, negative_slope=0.3, dropout=0.4).double()
    second = GATConv(8, 3, 2, concat=False, negative_slope=0.3, dropout=0.4).double()
    first.load_state_dict(model.conv1.state_dict())
    second.load_state_dict(model.conv2.state_dict())
    torch.manual_seed(1)
    hidden = F.elu(first(F.dropout(graph.x, feature_dropout), graph.edge_index))
    expected = second(F.dropout(hidden, feature_dropout), graph.edge_index)
    torch.manual_seed(1)
    torch.testing.assert_close(model(graph), expected)
    assert [type(layer) for layer in model.children()] == [GATConv, GATConv]


def test_third_derivative_through_meta_equals_central_differences(graph):
    model = small_gat().eval()
    directions = {name: torch.randn_like(weight) for name, weight in model.named_parameters()}

    def derivative(order, at):
        step = torch.tensor(at, dtype=torch.float64, requires_grad=True)
        params = {name: p + step * directions[name] for name, p in model.named_parameters()}
        value = meta.functional_forward(model, params, graph).logsumexp(1).sum()
        for _ in range(order):
            (value,) = torch.autograd.grad(value, step, create_graph=True)
        return value.item()

    for order in (1, 2, 3):
        difference = (derivative(order - 1, 1e-6) - derivative(order - 1, -1e-6)) / 2e-6
        assert derivative(order, 0.0) == pytest.approx(difference, rel=1e-5)


@pytest.mark.parametrize(
    "setting", [{"heads": 0}, {"hidden": 2.5}, {"dropout": 1.0}, {"negative_slope": float("nan")}]
)
def test_bad_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        GAT(3, 2, **setting)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("nodes", [np.arange(40), np.array([39, 3, 17, 5])])
def test_receptive_field_has_the_logits_and_gradients_of_pyg(graph, form, nodes):
    model = small_gat(dropout=0.0)
    ours = field_of(graph, nodes, form).training_logits(model, torch.Generator())
    theirs = model(graph)[nodes]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours.square().sum(), model.parameters()),
        torch.autograd.grad(theirs.square().sum(), model.parameters()),
    )


@pytest.mark.parametrize("batch_edges", [1, 7, 1000])
def test_batched_logits_equal_the_whole_graph(graph, batch_edges):
    model = small_gat(feature_dropout=0.5).eval()
    logits = field_of(graph, np.arange(40)).logits(model, batch_edges)
    torch.testing.assert_close(logits, model(graph))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shares", [(0.3, 0.0), (0.0, 0.3)])
def test_dropout_has_the_mean_and_spread_of_pyg(graph, form, shares):
    model = small_gat(dropout=shares[0], feature_dropout=shares[1])
    copies = 1500
    x, one = graph.x[:4].abs().add(0.5), torch.tensor([[0, 1, 2, 3], [1, 2, 0, 0]])
    edges = (one[:, None] + 4 * torch.arange(copies)[:, None]).flatten(1)
    many = Data(x=x.repeat(copies, 1), edge_index=edges)
    matrix = incoming(*edges.numpy(), 4 * copies)
    field = ReceptiveField(form(many.x.numpy()), matrix, np.arange(4 * copies), CPU)
    ours = field.training_logits(model, torch.Generator().manual_seed(0)).view(copies, -1)
    theirs = model(many).view(copies, -1)
    assert ((ours.mean(0) - theirs.mean(0)).abs() < 0.15 * theirs.std(0)).all()
    torch.testing.assert_close(ours.std(0), theirs.std(0), rtol=0.15, atol=0)
