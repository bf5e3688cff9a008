"""The weights that a malicious server sends."""

import pytest
import torch
from table_victims import mixed
from torch import nn
from torch.nn.functional import cross_entropy

from harness import InputError, LocalTraining, TableExamples, TableInput
from harness.crafted import craft


def rows(count, features=8):
    values = torch.randn(count, features).exp()  # Far from normal.
    return TableExamples(values, torch.randint(3, (count,)), TableInput(features))


def mlp(*between, units=32, bias=True):
    return nn.Sequential(nn.Linear(8, units, bias), *between, nn.Linear(units, 3))


class Backwards(nn.Module):
    """Declares its layers in another order than it calls them, and returns a dict."""

    def __init__(self, skips=False):
        super().__init__()
        self.b, self.a, self.skips = nn.Linear(32, 3), nn.Linear(8, 32), skips

    def forward(self, x):
        hidden = self.a(x)
        skipped = hidden[:, :3] if self.skips else 0
        return {"logits": self.b(hidden.relu()) + skipped}


def test_new_examples_spread_evenly_over_the_bins():
    weights = craft(mlp(nn.ReLU()), rows(2000))
    is_open = rows(20_000).rows @ weights["0.weight"].T + weights["0.bias"] > 0
    counts = is_open.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 32
    assert (counts / 20_000).square().sum() < 1.1 / 32  # The chance that two collide.


def test_the_gradient_of_one_example_is_the_same_in_every_open_unit():
    model, example = mlp(nn.ReLU()), rows(1)
    model.load_state_dict(craft(model, rows(500)))
    cross_entropy(model(example.rows), example.labels).backward()
    is_open = model[0](example.rows)[0] > 0
    read = model[0].weight.grad[is_open] / model[0].bias.grad[is_open][0]
    torch.testing.assert_close(read, example.rows.expand(int(is_open.sum()), -1))


def test_it_repeats_for_a_seed_and_changes_nothing_else():
    model, public = mlp(nn.ReLU()).eval(), rows(100)
    model[2].bias.requires_grad_(False)
    before, state = {n: t.clone() for n, t in model.state_dict().items()}, torch.get_rng_state()
    first, again, other = (craft(model, public, LocalTraining(), seed) for seed in (1, 1, 2))
    assert list(first) == ["0.weight", "0.bias", "2.weight"]
    assert all(first[name].equal(again[name]) for name in first)
    assert not first["0.weight"].equal(other["0.weight"])
    assert all(t.equal(before[name]) for name, t in model.state_dict().items())
    assert not model.training
    assert torch.get_rng_state().equal(state)


def test_layers_are_found_by_the_order_of_their_calls():
    weights = craft(Backwards(), rows(100))
    assert len(weights["a.weight"].abs().unique(dim=0)) == 1
    assert len(weights["b.weight"].unique(dim=1).T) == 1


def test_repeated_rows_leave_the_thresholds_apart():
    values, inputs = mixed(3)
    public = TableExamples(values.repeat(50, 1), torch.zeros(150), inputs)
    model = nn.Sequential(nn.Linear(27, 64), nn.ReLU(), nn.Linear(64, 2))
    assert len(craft(model, public)["0.bias"].unique()) == 64


def frozen():
    model = mlp(nn.ReLU())
    model[2].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Linear(8, 3), "only one linear layer"),
        (lambda: mlp(nn.Tanh()), "something else"),
        (lambda: mlp(), "something else"),
        (lambda: mlp(nn.ReLU(), nn.Dropout()).eval(), "something else"),
        (lambda: mlp(nn.BatchNorm1d(32), nn.ReLU()), "something else"),
        (lambda: mlp(nn.ReLU(), bias=False), "'0' has no bias"),
        (lambda: mlp(nn.ReLU(), units=1), "single unit"),
        (lambda: mlp(nn.ReLU()).bfloat16(), "half precision"),
        (frozen, "'2' is frozen"),
        (lambda: Backwards(skips=True), "skip connection"),
    ],
)
def test_an_unsuitable_model_is_refused_with_the_reason(build, reason):
    with pytest.raises(InputError, match=reason):
        craft(build(), rows(100))


def test_unsuitable_public_examples_are_refused():
    model, few = mlp(nn.ReLU()), rows(15)
    with pytest.raises(InputError, match="at least 16 public examples"):
        craft(model, few)
    with pytest.raises(InputError, match="all alike"):
        craft(model, few.subset(torch.zeros(20, dtype=torch.long)))
    with pytest.raises(InputError, match="not a tuple"):
        craft(model, few.batch())
    with pytest.raises(InputError, match="count must be"):
        craft(model, rows(20), count=0)
