"""A traced meta-step follows every change that an eager one would."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from meta_tests.test_maml_support import gradients
from meta_tests.zoo import Custom
from torch import nn

import meta

pytestmark = pytest.mark.filterwarnings("error:compile=True falls back")
SCALE = 1.0


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """The graphs traced so far. They run as they are, since building C++ kernels is slow."""
    graphs = []
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield graphs


def assert_as_eager(maml, tasks):
    eager = meta.MAML(maml.model, maml.loss_fn, lr=maml.lr, steps=maml.steps)
    expected = gradients(eager, tasks, tasks)
    for _ in range(2):
        torch.testing.assert_close(gradients(maml, tasks, tasks), expected)


def scaled_by_a_global(outputs, targets):
    return SCALE * F.mse_loss(outputs, targets)


CHANGES = {
    "rate": lambda maml: setattr(maml, "lr", 0.3),
    "loss module": lambda maml: setattr(maml, "loss_fn", nn.L1Loss()),
    "loss setting": lambda maml: setattr(maml.loss_fn, "reduction", "sum"),
    "layer": lambda maml: maml.model.__setitem__(1, nn.Tanh()),
    "dropout rate": lambda maml: setattr(maml.model[1], "p", 1.0),
    "tensor attribute": lambda maml: setattr(maml.model[2], "mask", torch.tensor([1.0, 0.0])),
    "config object": lambda maml: setattr(maml.model[2].config, "gain", 2.0),
    "hook": lambda maml: maml.model.register_forward_hook(lambda module, x, y: 2 * y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_learner_is_followed(change):
    masked = Custom(
        lambda self, x: self.config.gain * self.mask * x,
        mask=torch.ones(2),
        config=SimpleNamespace(gain=1.0),
    )
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.0), masked)
    maml, tasks = meta.MAML(model, nn.MSELoss(), lr=0.1, steps=1, compile=True), pairs()
    maml.backward(tasks, tasks)
    CHANGES[change](maml)
    assert_as_eager(maml, tasks)


def pairs():
    return torch.randn(2, 3, 2), torch.randn(2, 3, 2)


def test_values_that_the_loss_reads_are_followed(monkeypatch):
    power = 2

    def loss(outputs, targets):
        return scaled_by_a_global(outputs, targets) ** power

    maml, tasks = meta.MAML(nn.Linear(2, 2), loss, lr=0.1, steps=0, compile=True), pairs()
    maml.backward(tasks, tasks)
    power = 3
    assert_as_eager(maml, tasks)
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    assert_as_eager(maml, tasks)


def test_a_changed_tensor_needs_no_new_graph(traces):
    weight = torch.ones(2)
    loss = partial(F.binary_cross_entropy_with_logits, pos_weight=weight)
    maml, tasks = meta.MAML(nn.Linear(2, 2), loss, lr=0.1, steps=0, compile=True), pairs()
    maml.backward(tasks, tasks)
    weight.mul_(3)
    assert_as_eager(maml, tasks)
    assert len(traces) == 1


def test_inputs_go_by_key_and_not_by_position():
    model = Custom(lambda self, x: self.net(x["a"] - x["b"]), net=nn.Linear(2, 2))
    maml, (a, b) = meta.MAML(model, F.mse_loss, lr=0.1, steps=0, compile=True), pairs()
    for inputs in {"a": a, "b": b}, {"b": b, "a": a}:
        assert_as_eager(maml, (inputs, a))


@pytest.mark.parametrize("source", [random, np.random])
def test_draws_from_outside_torch_stay_fresh(source):
    model = Custom(lambda self, x: source.random() * self.net(x), net=nn.Linear(2, 2))
    maml, tasks = meta.MAML(model, F.mse_loss, lr=0.1, steps=0, compile=True), pairs()
    with pytest.warns(UserWarning, match="Draw with torch"):
        maml.backward(tasks, tasks)
    assert maml.backward(tasks, tasks) != maml.backward(tasks, tasks)


def test_leaving_autocast_is_followed():
    maml, tasks = meta.MAML(nn.Linear(2, 2), F.mse_loss, lr=0.1, steps=0, compile=True), pairs()
    with torch.autocast("cpu", torch.bfloat16):
        maml.backward(tasks, tasks)
    assert_as_eager(maml, tasks)


@pytest.mark.parametrize(
    "path", ["torch._inductor.compile", "torch.fx.experimental.proxy_tensor.make_fx"]
)
def test_a_torch_without_the_compiler_runs_eagerly(path, monkeypatch):
    monkeypatch.delattr(path)
    maml = meta.MAML(nn.Linear(2, 1), F.mse_loss, lr=0.1, steps=1, compile=True)
    with pytest.warns(UserWarning, match="Compiling needs make_fx"):
        assert_as_eager(maml, (torch.randn(2, 3, 2), torch.randn(2, 3, 1)))
