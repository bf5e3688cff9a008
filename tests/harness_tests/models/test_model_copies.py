"""Reparametrised models are copied, and run on substitute weights, as torch itself runs them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import meta
from harness.modalities.graphs.inputs import GraphInput
from harness.models.architecture import Blueprint
from harness.models.copying import copy_model

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*is deprecated")


class Recurrent(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.lstm = nn.LSTM(3, 3)
        change(self.lstm, name="weight_hh_l0")

    def forward(self, x):
        return self.lstm(x)[0]


class KeepsActivations(nn.Linear):
    def forward(self, x):
        self.seen = {"outputs": [super().forward(x)]}
        return self.seen["outputs"][0]


def pruned(layer, name="weight"):
    return prune.l1_unstructured(prune.random_unstructured(layer, name, 0.2), name, 0.2)


MODELS = {
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 3)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
    "prune": lambda: pruned(nn.Linear(3, 3)),
    "new weight_norm": lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
    "new spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(3, 3)),
    "parametrize": lambda: parametrize.register_parametrization(
        nn.Linear(3, 3), "weight", nn.Softplus()
    ),
    "weight_norm LSTM": lambda: Recurrent(nn.utils.weight_norm),
    "pruned LSTM": lambda: Recurrent(pruned),
    "activations": lambda: KeepsActivations(3, 3),
}


def used(name, x):
    torch.manual_seed(1)
    model = MODELS[name]().double()
    model(x)
    return model


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("name", MODELS)
def test_a_copy_trains_as_the_original_would_and_leaves_it_alone(name):
    x = torch.randn(4, 3).double()
    model = used(name, x)
    torch.testing.assert_close(train(copy_model(model), x), train(used(name, x), x))
    torch.testing.assert_close(model.state_dict(), used(name, x).state_dict())


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_substitutes_give_torchs_output_and_the_true_gradient(name, training, copied):
    x = torch.randn(4, 3).double()
    model, reference = used(name, x).train(training), used(name, x).train(training)
    model = copy_model(model) if copied else model
    with torch.no_grad():
        for weight in reference.parameters():
            weight.mul_(1.3 + torch.rand_like(weight) / 2)
    params = {k: p.detach().clone().requires_grad_() for k, p in reference.named_parameters()}

    def call(*values):
        return meta.functional_forward(model, dict(zip(params, values, strict=True)), x)

    torch.testing.assert_close(call(*params.values()), reference(x))
    assert torch.autograd.gradcheck(call, tuple(params.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(call, tuple(params.values()), fast_mode=True)


def test_a_weight_tied_by_a_view_stays_tied():
    class Tied(nn.Linear):
        def __init__(self):
            torch.manual_seed(1)
            super().__init__(3, 2)
            self.decoder = self.weight.t()[1:]

        def forward(self, x):
            return nn.functional.linear(super().forward(x), self.decoder)

    x, model = torch.randn(4, 3), Tied()
    with torch.no_grad():
        copied = copy_model(model)
    torch.testing.assert_close(train(copied, x), train(Tied(), x))


def test_lazy_layers_stay_lazy_and_apart():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    copied = copy_model(model)
    copied(torch.randn(4, 5))
    assert copied[1].running_mean.shape == (3,)
    assert nn.parameter.is_lazy(model[0].weight)
    assert nn.parameter.is_lazy(model[1].running_mean)


def test_a_copy_answers_for_a_new_graph():
    from torch_geometric.nn import GCNConv

    x, first, second = torch.randn(3, 2), torch.tensor([[0], [1]]), torch.tensor([[1], [2]])
    cached, plain = GCNConv(2, 2, cached=True), GCNConv(2, 2)
    plain.load_state_dict(cached.state_dict())
    cached(x, first)
    torch.testing.assert_close(copy_model(cached)(x, second), plain(x, second))
    assert cached._cached_edge_index is not None


@pytest.mark.parametrize(("layer", "options"), [("GATConv", {}), ("GCNConv", {"cached": True})])
def test_a_lazy_graph_layer_is_sized_from_the_data(layer, options):
    import torch_geometric.nn
    from torch_geometric.data import Data

    class Net(nn.Module):
        def __init__(self, features=-1):
            super().__init__()
            self.conv = getattr(torch_geometric.nn, layer)(features, 16, **options)

        def forward(self, data):
            return self.conv(data.x, data.edge_index)

    for source in (Net, Net()):
        blueprint = Blueprint(architecture=source, inputs=GraphInput(7), classes=16)
        model, sized = blueprint.build(seed=3), Net(7)
        sized.load_state_dict(blueprint.build(seed=3).state_dict())
        graph = Data(x=torch.randn(5, 7), edge_index=torch.tensor([[0, 3, 4], [1, 1, 2]]))
        torch.testing.assert_close(model(graph), sized(graph))


def test_an_attribute_that_is_only_named_like_a_graph_cache_is_kept():
    model = nn.Sequential(nn.Flatten(0), nn.Linear(2, 2))
    model._cached_h, model._cached_x = torch.ones(2), 0
    copied = copy_model(model)
    assert (copied._cached_h.tolist(), copied._cached_x) == ([1, 1], 0)
    torch.testing.assert_close(copied(torch.ones(1, 2)), model(torch.ones(1, 2)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("grad_enabled", [True, False])
def test_a_copy_of_torchscript_gets_its_own_gradients(grad_enabled):
    model = torch.jit.trace(nn.Linear(2, 1), torch.ones(2))
    model.bias.requires_grad_(False)
    with torch.set_grad_enabled(grad_enabled):
        copied = copy_model(model)
    copied(torch.tensor([2.0, 3.0])).backward()
    assert copied.weight.grad.tolist() == [[2, 3]]
    assert model.weight.grad is None
    assert not copied.bias.requires_grad
