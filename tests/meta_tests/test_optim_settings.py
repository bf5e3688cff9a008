"""Every setting of an optimizer may be a tensor, and then has its true gradient."""

from functools import partial

import pytest
import torch
from torch import nn

import meta
from meta import optim


def betas(kind, position):
    def build(lr, beta, **others):
        return kind(lr, betas=(beta, 0.99) if position == 0 else (0.9, beta), **others)

    return build


# At the default threshold, a vector's first step lies exactly on the clip's corner.
ADAFACTOR = partial(optim.Adafactor, clip_threshold=0.5)
KINDS = optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, ADAFACTOR
KINDS += optim.Adamax, optim.NAdam
OTHERS = (
    optim.Adadelta,
    partial(optim.ASGD, lambd=0.5),
    partial(optim.Adam, betas=(0.5, 0.1), amsgrad=True),
    partial(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
)
CASES = [
    *((kind, key, value) for kind in KINDS for key in ("lr", "weight_decay") for value in (0, 0.1)),
    *((kind, "eps", value) for kind in KINDS[1:] for value in (0, 0.01)),
    *((kind, "momentum", value) for kind in (optim.SGD, optim.RMSprop) for value in (0, 0.9)),
    *((partial(optim.SGD, nesterov=True), "momentum", value) for value in (0, 0.9)),
    *((betas(k, at), "beta", v) for k in KINDS[1:3] for at in (0, 1) for v in (0, 0.999)),
    *((betas(k, at), "beta", v) for k in KINDS[-2:] for at in (0, 1) for v in (0, 0.9)),
    *((k, key, value) for k in OTHERS for key in ("lr", "weight_decay") for value in (0, 0.1)),
    *((partial(optim.SGD, momentum=0.9), "dampening", value) for value in (0, 0.5)),
    *((optim.Adagrad, k, v) for k in ("lr_decay", "initial_accumulator_value") for v in (0, 0.5)),
    *((optim.Adadelta, "rho", value) for value in (0, 0.9)),
    (optim.Adadelta, "eps", 0.01),
    *((OTHERS[1], key, value) for key in ("lambd", "alpha") for value in (0, 0.7)),
    *((optim.NAdam, "momentum_decay", value) for value in (0, 0.5)),
    (partial(optim.RMSprop, centered=True), "alpha", 0.9),
    *((optim.RMSprop, "alpha", value) for value in (0, 0.9)),
    *((optim.Adafactor, "clip_threshold", value) for value in (0.3, 5)),
    *((ADAFACTOR, "decay_rate", value) for value in (0, -0.8)),
]


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("kind", "key", "value"), CASES)
def test_a_setting_has_the_gradient_of_finite_differences(kind, key, value, steps):
    start = {"matrix": 1 + torch.rand(2, 3).double(), "vector": -1 - torch.rand(3).double()}

    def final(setting):
        optimizer = kind(**{"lr": 0.05, key: setting})
        weights = meta.adapt(
            lambda params, _: {name: w**3 / 3 for name, w in params.items()},
            start,
            range(steps),
            optimizer,
        )
        return sum(weight.sin().sum() for weight in weights.values())

    setting = torch.tensor(float(value), dtype=torch.float64, requires_grad=True)
    loss = final(setting)
    slope = torch.autograd.grad(loss, setting)[0] if loss.requires_grad else torch.zeros(())
    difference = (final(setting + 1e-7) - final(setting - 1e-7)) / 2e-7
    assert slope.item() == pytest.approx(difference.item(), rel=1e-5, abs=1e-7)
    if value:
        assert loss.item() == pytest.approx(final(value).item(), rel=1e-12)


# With no gradient, the first divides 0 by 0, and the second's difference takes a negative's root.
UNDEFINED = ("eps", 0), ("initial_accumulator_value", 0)


@pytest.mark.parametrize(("kind", "key", "value"), [c for c in CASES if c[1:] not in UNDEFINED])
def test_a_setting_has_its_gradient_where_the_weights_have_none(kind, key, value):
    start = torch.tensor([0.0, 1.0, -2.0], dtype=torch.float64)

    def final(setting):
        optimizer = kind(**{"lr": 0.05, key: setting})
        weights = meta.adapt(lambda p, _: {"w": p["w"] ** 3}, {"w": start}, range(3), optimizer)
        return weights["w"].exp()

    setting = torch.tensor(float(value), dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(final, setting, eps=1e-7, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("kind", [optim.Adamax, optim.NAdam, optim.Adadelta, optim.Adagrad])
def test_a_step_has_its_true_slope_at_a_gradient_of_zero(kind):
    def final(grads):
        start = {"w": torch.ones(2, dtype=torch.float64)}
        return meta.adapt(lambda _, grad: {"w": grad}, start, grads, kind(0.1, eps=0.01))["w"]

    grads = torch.tensor([[0.0, 1.0], [0.0, 0.0], [0.5, 0.0]], dtype=torch.float64)
    assert torch.autograd.gradcheck(final, grads.requires_grad_(), eps=1e-8)


def test_a_learner_learns_a_setting_that_it_owns_and_refuses_another():
    momentum = nn.Parameter(torch.tensor(0.0, dtype=torch.float64))
    inner = partial(optim.SGD, momentum=momentum)
    learner = meta.MAML(nn.Linear(2, 1).double(), nn.MSELoss(), lr=0.1, steps=2, inner=inner)
    tasks = [(x, x[..., :1].sin()) for x in torch.randn(2, 3, 4, 2).double()]
    with pytest.raises(ValueError, match="setting of inner requires a gradient"):
        learner.backward(*tasks)

    learner.momentum = momentum
    learner.backward(*tasks)
    slope, losses = momentum.grad.item(), []
    for value in (1e-6, -1e-6):
        momentum.detach().fill_(value)
        losses.append(learner.backward(*tasks).item())
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_a_setting_that_is_computed_from_a_parameter_is_learned_or_refused():
    raw = nn.Parameter(torch.tensor(0.0, dtype=torch.float64))
    learner = meta.MAML(
        nn.Linear(2, 1).double(),
        nn.MSELoss(),
        lr=0.1,
        steps=2,
        inner=lambda lr: optim.SGD(lr, momentum=raw.sigmoid()),
    )
    tasks = [(x, x[..., :1].sin()) for x in torch.randn(2, 3, 4, 2).double()]
    with pytest.raises(ValueError, match="reaches the learner's parameters only"):
        learner.backward(*tasks)

    learner.raw = raw
    learner.backward(*tasks)
    slope, losses = raw.grad.item(), []
    for value in (1e-6, -1e-6):
        raw.detach().fill_(value)
        losses.append(learner.backward(*tasks).item())
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    "algorithm", [partial(meta.MAML, first_order=True), meta.Reptile, meta.ImplicitMAML]
)
def test_an_algorithm_that_cannot_learn_a_setting_says_so(algorithm):
    momentum = nn.Parameter(torch.tensor(0.5))
    inner = partial(optim.SGD, momentum=momentum)
    learner = algorithm(nn.Linear(2, 1), nn.MSELoss(), lr=0.1, steps=2, inner=inner)
    learner.momentum = momentum
    tasks = [(x, x[..., :1].sin()) for x in torch.randn(2, 3, 4, 2)]
    with pytest.raises(ValueError, match="does not differentiate its inner steps"):
        learner.backward(*tasks)

    momentum.requires_grad_(False)
    learner.backward(*tasks)
    assert learner.model.weight.grad.abs().sum() > 0
