"""The parts of the membership score, against autograd and explicit inverses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from attacks.membership_inference.layer_update import LayerUpdate, as_matrix
from attacks.membership_inference.layers import Factors, Trace
from attacks.membership_inference.moments import Moments


class Functional(nn.Module):
    """One weight, used twice and by no module."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return F.linear(F.linear(x, weight=self.mix).tanh(), self.mix)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(5, 3), (5,)),
        (lambda: nn.Linear(5, 3, bias=False), (7, 5)),
        (lambda: nn.Conv1d(2, 9, 3, stride=2), (2, 9)),
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), dilation=(1, 2), groups=2), (4, 6, 7)),
        (lambda: nn.Conv2d(2, 3, (2, 3), padding="same"), (2, 5, 4)),
        (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 5, 4)),
        (lambda: nn.Conv3d(2, 3, 2), (2, 3, 4, 3)),
        (Functional, (4,)),
    ],
)
def test_factors_multiply_to_each_examples_gradient(layer, shape):
    model = nn.Sequential(layer(), nn.LeakyReLU(inplace=True), nn.Flatten(), nn.LazyLinear(3))
    inputs, labels = torch.randn(4, *shape), torch.tensor([0, 2, 1, 2])
    model(inputs)
    found = dict(Trace(model, (inputs, labels)).factors(F.cross_entropy))
    assert len(found) == 2
    for at in range(4):
        model.zero_grad()
        F.cross_entropy(model(inputs[at : at + 1]), labels[at : at + 1]).backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        for name, own in found.items():
            product = own.errors[:, at].mT @ own.inputs[:, at]
            expected = as_matrix(gradients, [name, own.bias] if own.bias else [name], len(product))
            torch.testing.assert_close(product / product.abs().max(), expected, atol=1e-4, rtol=0)


def test_a_confident_example_keeps_its_error():
    model = nn.Linear(1, 2)
    model.load_state_dict({"weight": torch.tensor([[25.0], [0.0]]), "bias": torch.zeros(2)})
    ((_, found),) = Trace(model, (torch.ones(1, 1), torch.tensor([0]))).factors(F.cross_entropy)
    assert found.errors.flatten().tolist() == pytest.approx([-1, 1], abs=1e-3)


def damped_inverse(moments, damping):
    return torch.linalg.inv(moments + damping * moments.diag().mean() * torch.eye(len(moments)))


@pytest.mark.parametrize("count", [5, 40])
def test_moments_are_inverted_with_fewer_rows_than_columns_or_more(count):
    rows = torch.randn(count, 12, dtype=torch.float64)
    found = Moments(rows[None], 0.1).solve(torch.eye(12)[None])[0]
    expected = damped_inverse(rows.T @ rows, 0.1)
    torch.testing.assert_close(found / found.norm(), expected / expected.norm())


@pytest.mark.parametrize("units", [8, 20])
def test_a_layers_score_is_its_formula(units):
    public, update = torch.randn(50, 8), torch.randn(units, 8)
    errors, inputs = torch.randn(6, units), torch.randn(6, 8)
    layer = LayerUpdate(update[None], Moments(public[None], 0.1), None)
    found = layer.scores(Factors(errors[None, :, None], inputs[None, :, None], None)).float()
    a = damped_inverse(public.T @ public, 0.1)
    c = damped_inverse(update @ a @ update.T, 0.02)
    energy = (errors @ c @ errors.T).diag() * (inputs @ a @ inputs.T).diag()
    expected = (errors @ c @ update @ a @ inputs.T).diag() / energy.sqrt()
    torch.testing.assert_close(found / found.norm(), expected / expected.norm(), atol=1e-3, rtol=0)
