"""DP-SGD's clipped sum against a backward pass for each example."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import meta
from harness import ImageExamples, ImageInput, LocalTraining
from harness.training import per_example


class Mixed(nn.Module):
    """Dense layers that are used once, twice, on several rows, outside a layer, and never."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, 2, 3, padding=1), nn.Linear(64, 3)
        self.rows, self.once = nn.Linear(64, 64), nn.Linear(128, 64, bias=False)
        self.twice, self.tied, self.idle = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, images):
        hidden = self.once(self.rows(self.stem(images).flatten(2)).flatten(1)).relu_()
        hidden = self.tied(self.twice(self.twice(hidden).tanh()))
        return self.head(hidden @ self.tied.weight)


def examples_of(images):
    return ImageExamples(images, torch.arange(len(images)) % 3, ImageInput((1, 8, 8)))


def clipped_mean(model, examples, clip):
    weights = dict(model.named_parameters())
    mean = dict.fromkeys(weights, 0)
    for at in range(len(examples)):
        inputs, label = examples.batch(slice(at, at + 1))
        loss = cross_entropy(model(inputs), label)
        found = torch.autograd.grad(
            loss, list(weights.values()), create_graph=True, materialize_grads=True
        )
        grads = dict(zip(weights, found, strict=True))
        norm = torch.cat([g.flatten() for g in grads.values()]).double().norm()
        share = (clip / norm).clamp(max=1).float() / len(examples)
        mean = {name: mean[name] + share * grads[name] for name in weights}
    return mean


def one_step(clip):
    rule = {"name": "dp-sgd", "clip": clip, "noise_multiplier": 0}
    return LocalTraining(rule=rule, batch_size=None, optimizer={"learning_rate": 1})


@pytest.fixture
def model():
    torch.manual_seed(0)
    return Mixed()


def test_only_a_weight_with_one_use_on_one_row_is_factored(model):
    loss, examples = meta.LossGradient(model, cross_entropy), examples_of(torch.rand(2, 1, 8, 8))
    weights = dict(model.named_parameters())
    assert per_example.factorable_weights(loss, weights, examples) == ["once.weight"]


@pytest.mark.parametrize("clip", [0.1, 100])
@pytest.mark.parametrize("in_a_stack", [2**22, 1])
def test_a_step_is_the_mean_of_clipped_gradients(model, clip, in_a_stack, monkeypatch):
    monkeypatch.setattr(per_example, "_NUMBERS_IN_A_STACK", in_a_stack)
    monkeypatch.delattr(per_example, "clipped")  # So that the loop cannot stand in.
    examples, trained = examples_of(torch.rand(7, 1, 8, 8)), copy.deepcopy(model)
    one_step(clip).run(trained, examples)
    update = {name: w - trained.get_parameter(name) for name, w in model.named_parameters()}
    torch.testing.assert_close(update, clipped_mean(model, examples, clip), atol=1e-6, rtol=1e-4)


def test_a_replay_has_the_derivative_by_the_pixels(model):
    images = torch.rand(3, 1, 8, 8, requires_grad=True)
    examples = examples_of(images)
    found, expected = (
        torch.autograd.grad(update["once.weight"].square().sum(), images)[0]
        for update in (one_step(0.1).replay(model, examples), clipped_mean(model, examples, 0.1))
    )
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_gradient_whose_square_overflows_is_still_clipped(model):
    model.head.weight.data *= 1e21
    update = one_step(1).replay(model, examples_of(torch.rand(3, 1, 8, 8)))
    assert 0.1 < torch.cat([t.flatten() for t in update.values()]).norm() <= 1
