"""Reparametrised layers, constant buffers and mixed modes."""

import pytest
import torch
from graph_victims import CLASSES, WORDS, Stack, assert_exact, observe, private_graph
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch_geometric.nn import GCNConv
from victims import gain, gradient_victim, small_cnn, smooth_images

import attacks
from attacks.images.head import find_head
from attacks.images.matching.guess import Targets
from attacks.images.matching.problem import Problem
from attacks.images.matching.simulation import Simulation, cosine_distance
from harness import ImageExamples, ImageInput, InputError, LocalTraining, Observation
from harness.models.copying import copy_model

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


class Standardised(nn.Linear):
    def forward(self, values):
        weight = self.weight - self.weight.mean(1, keepdim=True)
        return nn.functional.linear(values, weight / weight.norm(dim=1, keepdim=True), self.bias)


REPARAMETRISE = {
    "old weight_norm": nn.utils.weight_norm,
    "old spectral_norm": nn.utils.spectral_norm,
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "a subclass": lambda layer: Standardised(layer.in_features, layer.out_features),
}


def observed(model):
    image, label = smooth_images(1), torch.tensor([2])
    nn.functional.cross_entropy(model.eval()(image), label).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    return Observation.from_gradient(model, gradient, ImageInput((3, 8, 8))), image


@pytest.mark.parametrize("kind", REPARAMETRISE)
def test_a_reparametrised_layer_is_matched_and_never_read_as_a_plain_one(kind):
    first, last = (REPARAMETRISE[kind](nn.Linear(*sizes)) for sizes in ((192, 30), (30, 4)))
    model = nn.Sequential(nn.Flatten(), first, nn.Tanh(), last)
    for _ in range(10):  # The spectral norm's estimate settles.
        model(smooth_images(1))
    seen, image = observed(model)
    assert find_head(seen.model, seen.inputs) is None
    with pytest.raises(InputError, match="computes its weight"):
        attacks.invert(seen, method="closed-form")
    found = attacks.invert(seen, method={"name": "matching", "iterations": 100})
    assert gain(found, image) > 10
    assert found.labels.tolist() == [2]


def test_the_closed_form_solves_a_plain_layer_before_a_reparametrised_head():
    head = nn.utils.weight_norm(nn.Linear(30, 4))
    seen, image = observed(nn.Sequential(nn.Flatten(), nn.Linear(192, 30), nn.ReLU(), head))
    found = attacks.invert(seen)
    assert (found.method, found.labels.tolist()) == ("closed-form", [2])
    torch.testing.assert_close(found.inputs, image)


def test_a_reparametrised_graph_layer_is_never_read_as_a_plain_one():
    graph, model = private_graph(), Stack(GCNConv(WORDS, 32), GCNConv(32, CLASSES))
    nn.utils.weight_norm(model.second.lin)
    assert_exact(attacks.invert(observe(model, *graph)), graph)
    nn.utils.weight_norm(model.first.lin)
    seen = observe(model, *graph)
    with pytest.raises(InputError, match="plain weight"):
        attacks.invert(seen)
    found = attacks.invert(seen, method={"name": "graph-matching", "nodes": 7, "work": 0.1})
    assert found.inputs.shape == graph[0].shape


class Masked(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 16), nn.Linear(384, 4)
        self.register_buffer("mask", torch.full((24, 24), -torch.inf).triu(1), persistent)

    def forward(self, images):
        rows = self.embed(images.flatten(1, 2))
        return self.head(((rows @ rows.mT / 4 + self.mask).softmax(2) @ rows + rows).flatten(1))


@pytest.mark.parametrize("persistent", [True, False])
def test_a_constant_infinite_mask_is_no_obstacle(persistent):
    model = Masked(persistent)
    seen, images, _ = gradient_victim(model, 1, statistics=dict(model.named_buffers()))
    found = attacks.invert(seen, method={"name": "matching", "iterations": 100})
    assert gain(found, images) > 15
    assert found.details["ignored"] == []


@pytest.mark.parametrize("lean", [False, True])
def test_a_frozen_norm_keeps_its_mode_inside_a_training_model(lean):
    model = small_cnn(norm=True).insert(3, nn.BatchNorm2d(8)).train()
    model[1].eval().requires_grad_(False).running_var.fill_(4)
    seen, images, labels = gradient_victim(model, 2)
    simulation = Simulation(Problem(seen), "replay", Targets.LABELS, lean=lean)
    made = simulation(simulation.start(images, labels))[0]
    assert cosine_distance(made, simulation.target) < 1e-9


def test_the_closed_form_sees_the_mode_of_a_norm_before_its_layer():
    layers = nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, 30), nn.ReLU(), nn.Linear(30, 4)
    model = nn.Sequential(*layers).train()
    details = attacks.invert(gradient_victim(model, 1)[0], method="closed-form").details
    assert (details["from_features"], details["verified"]) == (True, False)
    model[0].eval().running_var.fill_(4)
    seen, images, _ = gradient_victim(model, 1)
    found = attacks.invert(seen, method="closed-form")
    torch.testing.assert_close(found.inputs, images)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.head = nn.Linear(192, 30), nn.Linear(192, 4)
        self.t = self.a.weight.t()

    def forward(self, images):
        return self.head(self.a(images.flatten(1)).tanh() @ self.t.t())


@pytest.mark.parametrize("method", [None, "closed-form", "matching"])
def test_a_weight_tied_as_a_stored_view_is_refused_with_the_remedy(method):
    seen, _ = observed(Tied())
    with pytest.raises(InputError, match=r"'a\.weight'.*inside forward"):
        attacks.invert(seen, method=method)


@pytest.mark.filterwarnings("ignore:.*torch.jit:FutureWarning")
@pytest.mark.parametrize("method", [None, "idlg"])
def test_torchscript_is_refused_by_name(method):
    seen, _ = observed(torch.jit.script(small_cnn()))
    with pytest.raises(InputError, match="TorchScript"):
        attacks.invert(seen, method=method)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_half_precision_client_is_attacked_in_float32(optimizer):
    model, images, inputs = small_cnn().half(), smooth_images(1), ImageInput((3, 8, 8))
    training = LocalTraining(optimizer={"optimizer": optimizer, "learning_rate": 0.01})
    examples = ImageExamples(images.half(), torch.tensor([2]), inputs)
    training.run(client := copy_model(model), examples)
    seen = Observation.from_weights(model, client, inputs, training)
    found = attacks.invert(seen, method={"name": "matching", "iterations": 60})
    assert (found.inputs.dtype, found.labels.tolist()) == (torch.float32, [2])
    assert found.mismatch < 0.5
    assert optimizer == "adam" or gain(found, images) > 5
    assert "float16" in found.details["approximations"][0]


@pytest.mark.parametrize(
    ("layer", "is_smooth"),
    [
        (nn.Tanh, True),
        (nn.GELU, True),
        (nn.Identity, True),
        (lambda: nn.Softmax(1), True),
        (nn.ReLU, False),
        (lambda: nn.LeakyReLU(0.5), False),
        (nn.Hardtanh, False),
        (lambda: nn.Sequential(nn.Tanh(), nn.MaxPool2d(3, 1, 1)), False),
    ],
)
def test_kinks_are_found_by_trial(layer, is_smooth):
    assert Problem(gradient_victim(small_cnn(layer), 1)[0]).is_smooth == is_smooth
