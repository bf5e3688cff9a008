"""The MAML family on half-precision and complex weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import meta

ADAPTIVE = "adam", "adamw", "adagrad", "rmsprop", "adafactor"


def meta_step(dtype, rounded_to, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 5)).to(rounded_to).to(dtype)
    inputs, labels = (
        torch.randn(2, 4, 10, 16).to(rounded_to).to(dtype),
        torch.randint(5, (2, 4, 10)),
    )
    inputs[..., 0] = 0
    learner = meta.MAML(model, nn.functional.cross_entropy, lr=0.001, steps=2, **options)
    loss = learner.backward(*zip(inputs, labels, strict=True))
    return loss.item(), torch.cat([weight.grad.float().flatten() for weight in model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("inner", "first_order"), [("sgd", False), *((inner, True) for inner in ADAPTIVE)]
)
def test_half_precision_is_near_float32(dtype, inner, first_order):
    loss, grad = meta_step(dtype, dtype, inner=inner, first_order=first_order)
    true_loss, true_grad = meta_step(torch.float32, dtype, inner=inner, first_order=first_order)
    assert loss == pytest.approx(true_loss, rel=0.01)
    assert (grad - true_grad).norm() < 0.15 * true_grad.norm()


@pytest.mark.parametrize("inner", ADAPTIVE)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_derivative_that_half_precision_cannot_give_is_refused(inner, dtype):
    with pytest.raises(ValueError, match="cannot be differentiated in float16 or bfloat16"):
        meta_step(dtype, dtype, inner=inner)


class Complex(nn.Linear):
    def __init__(self):
        super().__init__(3, 2, dtype=torch.complex128)


class Pairs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.weight = nn.Parameter(torch.view_as_real(model.weight.detach()).clone())
        self.bias = nn.Parameter(torch.view_as_real(model.bias.detach()).clone())

    def forward(self, x):
        return x @ torch.view_as_complex(self.weight).T + torch.view_as_complex(self.bias)


@pytest.mark.parametrize("inner", ["sgd", "adam"])
@pytest.mark.parametrize(
    "algorithm",
    [
        meta.MAML,
        partial(meta.MAML, first_order=True),
        meta.ANIL,
        meta.Reptile,
        meta.MetaSGD,
        meta.MAMLPlusPlus,
        meta.ImplicitMAML,
    ],
)
def test_complex_weights_learn_as_pairs_of_reals(algorithm, inner):
    def loss_fn(outputs, targets):
        return (outputs - targets).abs().square().mean()

    model = Complex()
    pairs = Pairs(copy.deepcopy(model))
    tasks = [(x, x[..., :2].sin()) for x in torch.randn(2, 3, 4, 3, dtype=torch.complex128)]
    for each in (model, pairs):
        learner = algorithm(each, loss_fn, lr=0.05, steps=2, inner=inner)
        learner.backward(*tasks)
        assert not any(p.is_complex() for n, p in learner.named_parameters() if "rates" in n)
    torch.testing.assert_close(torch.view_as_real(model.weight.grad), pairs.weight.grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_mask_stays_infinite(dtype):
    params = {"mask": torch.tensor([-torch.inf, 1.0], dtype=dtype)}
    optimizer = meta.optim.SGD(0.25)
    state = optimizer.init(params)
    for _ in range(2):
        grads = {"mask": torch.tensor([0.0, 1.0], dtype=dtype)}
        params, state = optimizer.step(params, grads, state)
    assert params["mask"].tolist() == [-torch.inf, 0.5]
