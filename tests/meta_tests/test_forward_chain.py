"""A `Sequential` of torch's own layers skips the copy and the guard, until it is changed."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

from meta import functional_forward
from meta.forward import call, chain


def dense():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Sequential(nn.Linear(4, 4, bias=False)))


def shifted(model):
    return {name: (p + 1).detach().requires_grad_() for name, p in model.named_parameters()}


def assert_equals_a_real_model(model, x):
    params, twin = shifted(model), copy.deepcopy(model)
    twin.load_state_dict(params, strict=False)
    found = []
    for run, weights in (
        (lambda x: functional_forward(model, params, x), params.values()),
        (twin, twin.parameters()),
    ):
        torch.manual_seed(1)
        output = run(x.clone())
        found.append([output, *torch.autograd.grad(output.sin().sum(), list(weights))])
    assert_close(*found)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    "layer", [c for c in chain._LAYERS + chain._ACTIVATIONS if c is not nn.Linear]
)
def test_each_known_layer_gives_the_real_result_without_a_copy(layer, monkeypatch):
    monkeypatch.delattr(call, "Replica")
    shared = nn.Linear(4, 4)
    model = nn.Sequential(shared, layer(), dense(), nn.ReLU(inplace=True), shared)
    assert_equals_a_real_model(model, torch.randn(5, 4))


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.append(nn.Tanh()),
        lambda model: model.append(nn.BatchNorm1d(4)),
        lambda model: model.__setitem__(0, nn.Linear(4, 4, bias=False)),
        lambda model: model.register_forward_hook(lambda layer, args, output: -output),
        lambda model: model[0].register_forward_pre_hook(lambda layer, args: 2 * args[0]),
        lambda model: model[1].register_full_backward_hook(lambda layer, grads, _: [2 * grads[0]]),
        lambda model: setattr(model[0], "forward", types.MethodType(tripled, model[0])),
        lambda model: setattr(model[0], "__class__", Doubled),
        lambda model: setattr(model[2][0], "weight", model[0].weight),
        lambda model: nn.utils.parametrizations.weight_norm(model[0]),
    ],
)
def test_a_change_between_calls_is_noticed(change):
    model, x = dense(), torch.randn(5, 4)
    assert_equals_a_real_model(model, x)
    change(model)
    assert_equals_a_real_model(model, x)


def tripled(self, x):
    return 3 * x @ self.weight.T + self.bias


def test_a_patched_class_and_a_global_hook_are_noticed(monkeypatch):
    model, x = dense(), torch.randn(5, 4)
    assert_equals_a_real_model(model, x)
    with register_module_forward_hook(lambda layer, args, output: output + 1):
        assert_equals_a_real_model(model, x)
    monkeypatch.setattr(nn.Linear, "forward", tripled)
    assert_equals_a_real_model(model[:2], x)


def test_a_weight_that_became_a_stored_view_is_still_refused():
    model, x = dense(), torch.randn(5, 4)
    functional_forward(model, shifted(model), x)
    del model[2][0].weight
    model[2][0].weight = model[0].weight.t()
    with pytest.raises(RuntimeError, match=r"made from the module's own '0.weight'"):
        functional_forward(model, shifted(model), x)


def test_a_write_to_a_weight_that_is_also_the_input_is_still_refused():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True), nn.Linear(4, 4))
    weight = -torch.ones(4, 4)
    with pytest.raises(RuntimeError, match=r"writes to the parameter '2.weight'"):
        functional_forward(model, {"2.weight": weight}, weight)
    assert (weight == -1).all()
