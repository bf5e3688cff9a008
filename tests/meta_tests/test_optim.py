"""Each differentiable optimizer against its reference, step for step."""

import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meta
from meta import optim


def adafactor(params, **settings):
    reference = pytest.importorskip("transformers.optimization").Adafactor
    return reference(params, relative_step=False, scale_parameter=False, **settings)


TWINS = [
    (optim.SGD, torch.optim.SGD, {}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.Adam, torch.optim.Adam, {}),
    (optim.Adam, torch.optim.Adam, {"betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0.1}),
    (optim.AdamW, torch.optim.AdamW, {}),
    (optim.AdamW, torch.optim.AdamW, {"weight_decay": 0.1}),
    (optim.Adagrad, torch.optim.Adagrad, {"weight_decay": 0.1}),
    (optim.RMSprop, torch.optim.RMSprop, {}),
    (optim.RMSprop, torch.optim.RMSprop, {"alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1}),
    (optim.SGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
    (optim.Adam, torch.optim.Adam, {"betas": (0.5, 0.6), "amsgrad": True}),
    (optim.AdamW, torch.optim.AdamW, {"betas": (0.5, 0.6), "amsgrad": True}),
    (optim.Adagrad, torch.optim.Adagrad, {"lr_decay": 0.3, "initial_accumulator_value": 0.2}),
    (optim.RMSprop, torch.optim.RMSprop, {"alpha": 0.8, "centered": True, "momentum": 0.5}),
    (optim.Adadelta, torch.optim.Adadelta, {}),
    (optim.Adadelta, torch.optim.Adadelta, {"rho": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    (optim.Adamax, torch.optim.Adamax, {}),
    (optim.Adamax, torch.optim.Adamax, {"betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.1}),
    (optim.ASGD, torch.optim.ASGD, {}),
    (optim.ASGD, torch.optim.ASGD, {"lambd": 0.5, "alpha": 0.6, "t0": 2, "weight_decay": 0.1}),
    (optim.NAdam, torch.optim.NAdam, {}),
    (optim.NAdam, torch.optim.NAdam, {"momentum_decay": 0.5, "eps": 0.01, "weight_decay": 0.1}),
    (optim.NAdam, torch.optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.Adafactor, adafactor, {}),
    (optim.Adafactor, adafactor, {"weight_decay": 0.1, "clip_threshold": 0.5, "decay_rate": -0.5}),
]
twins = pytest.mark.parametrize(("ours", "reference", "settings"), TWINS)
SHAPES = {"scalar": (), "vector": (3,), "matrix": (3, 4), "kernel": (2, 3, 2, 2)}


@pytest.fixture
def in_float64():
    """Torch keeps ASGD's and NAdam's running numbers in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    return {n: torch.randn(s, dtype=torch.float64, generator=generator) for n, s in SHAPES.items()}


@twins
def test_follows_its_reference(ours, reference, settings, in_float64):
    params, optimizer = draw(0), ours(0.05, **settings)
    expected = {name: nn.Parameter(value.clone()) for name, value in params.items()}
    stepper, state = reference(expected.values(), lr=0.05, **settings), optimizer.init(params)
    for step in range(1, 8):
        grads = draw(step)
        if step == 3:
            del grads["vector"]
        for name, parameter in expected.items():
            parameter.grad = grads[name].clone() if name in grads else None
        stepper.step()
        params, state = optimizer.step(params, grads, state)
        torch.testing.assert_close(params, expected, rtol=1e-9, atol=1e-12)


@twins
@pytest.mark.parametrize("inputs", [[[1.0, 0.0]], [[0.0, 0.0]]])
def test_zero_gradients_give_a_finite_meta_gradient(ours, reference, settings, inputs):
    torch.manual_seed(0)
    model, batch = nn.Linear(2, 1), (torch.tensor(inputs, requires_grad=True), torch.ones(1, 1))
    rule, start = meta.LossGradient(model, F.mse_loss), dict(model.named_parameters())
    adapted = meta.adapt(rule, start, [batch], ours(0.1, **settings))
    loss = rule.loss(adapted, (torch.ones(1, 2), torch.zeros(1, 1)))
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, [*start.values(), batch[0]]))

    F.mse_loss(model(batch[0]), batch[1]).backward()
    reference(model.parameters(), lr=0.1, **settings).step()
    torch.testing.assert_close(adapted, start)


@twins
def test_derivatives_by_weights_and_rates(ours, reference, settings):
    def final(weight, lr):
        def rule(params, _):
            return {"w": params["w"].sin() + 2}

        return meta.adapt(rule, {"w": weight}, range(3), ours({"w": lr}, **settings))["w"]

    weight = draw(0)["matrix"][:2, :2].clone().requires_grad_()
    for shape in [(), (2, 2)]:
        lr = torch.full(shape, 0.05, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(final, (weight, lr))


@twins
def test_a_step_changes_none_of_its_arguments(ours, reference, settings):
    optimizer, grads = ours(0.1, **settings), draw(1)
    params, state = optimizer.step(draw(0), grads, optimizer.init(grads))
    once, twice = (optimizer.step(params, grads, state) for _ in range(2))
    torch.testing.assert_close(once, twice)
    torch.testing.assert_close(grads, draw(1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(optim.SGD, -0.1), "lr"),
        (partial(optim.Adam, math.nan), "lr"),
        (partial(optim.SGD, {"w": math.inf}), "lr"),
        (partial(optim.SGD, 0.1, nesterov=True), "momentum"),
        (partial(optim.Adam, 0.1, betas=(0.9, 1.0)), "betas"),
        (partial(optim.SGD, 0.1, dampening=0.5), "dampening"),
        (partial(optim.SGD, 0.1, momentum=0.9, nesterov=True, dampening=0.5), "dampening"),
        (partial(optim.Adamax, 0.1, betas=(0.9,)), "betas"),
        (partial(optim.NAdam, 0.1, momentum_decay=-1), "momentum_decay"),
        (partial(optim.Adadelta, 0.1, rho=1.5), "rho"),
        (partial(optim.ASGD, 0.1, lambd=math.nan), "lambd"),
        (partial(optim.Adagrad, 0.1, lr_decay=-1), "lr_decay"),
        (partial(optim.Adagrad, 0.1, eps=0), "eps"),
        (partial(optim.AdamW, 0.1, weight_decay=-1), "weight_decay"),
    ],
)
def test_bad_settings_are_refused_by_name(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_asgd_keeps_torchs_average_and_differentiates_it_by_t0(in_float64):
    def average(t0):
        optimizer, start = optim.ASGD(0.1, t0=t0), {"w": torch.ones(2)}
        _, state = meta.adapt(lambda p, _: p, start, range(7), optimizer, return_state=True)
        return state["w"]["average"]

    weight = nn.Parameter(torch.ones(2))
    reference = torch.optim.ASGD([weight], 0.1, t0=2.5)
    for _ in range(7):
        weight.grad = weight.detach().clone()
        reference.step()
    torch.testing.assert_close(average(2.5), reference.state[weight]["ax"])
    assert torch.autograd.gradcheck(average, torch.tensor(2.5, requires_grad=True))


def test_a_pickle_of_the_release_opens_and_steps():
    stored = (
        b"ccopy_reg\n_reconstructor\n(cmeta.optim\nAdagrad\nc__builtin__\nobject\nNtR"
        b"(dVlr\nF0.1\nsVweight_decay\nF0.0\nsVeps\nF1e-10\nsb."
    )
    old, new = (
        meta.adapt(lambda params, _: params, draw(0), range(2), optimizer)
        for optimizer in (pickle.loads(stored), optim.Adagrad(0.1))
    )
    torch.testing.assert_close(old, new, rtol=0, atol=0)


def test_a_missing_rate_is_named():
    optimizer, params = optim.SGD({"vector": 0.1}), draw(0)
    with pytest.raises(KeyError, match="scalar"):
        optimizer.step(params, params, optimizer.init(params))
