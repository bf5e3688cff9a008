"""A torch that lacks a private name is slower, and gives the same results."""

import ast
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from attacks.images.matching import tracing
from harness.core import sharing
from harness.models.copying import copy_model
from harness.models.state import find_roles
from meta.internals import find, tensors


def sought_by(module):
    calls = ast.walk(ast.parse(Path(module.__file__).read_text()))
    return [n.args[0].value for n in calls if getattr(getattr(n, "func", None), "id", "") == "find"]


def without(path, module, monkeypatch):
    """A fresh copy of `module`, as it would import where `path` is missing."""
    assert find(path) is not None
    monkeypatch.setattr("meta.internals.find", lambda own: None if own == path else find(own))
    scope = {"__name__": module.__name__}
    exec(Path(module.__file__).read_text(), scope)
    return scope


@pytest.mark.parametrize("path", sought_by(sharing))
def test_weights_are_then_copied_and_not_shared(path, monkeypatch):
    lacking = without(path, sharing, monkeypatch)
    model = lacking["share_frozen"](nn.Linear(2, 2).requires_grad_(False))
    before, copy = model.weight.clone(), lacking["shared"](model.weight)
    assert not lacking["is_shared"](model.weight)
    assert not lacking["same_memory"](copy, model.weight)
    copy.add_(1)
    assert lacking["for_reading"](model.weight).equal(before)


@pytest.mark.parametrize("path", sought_by(tracing))
def test_an_iteration_is_then_traced_less_or_not_at_all(path, monkeypatch):
    weight = torch.randn(4, 2, 3, 3).to(memory_format=torch.channels_last).requires_grad_()

    def iteration(image):
        image = image.detach().requires_grad_()
        loss = F.conv2d(image, weight).sigmoid().square().sum()
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), image)

    sample, other, third = ([image[None]] for image in torch.rand(3, 2, 5, 5))
    run = without(path, tracing, monkeypatch)["traced"](iteration, sample, other)
    assert (run is None) == path.endswith(("make_fx", "OpOverload"))
    if run is not None:
        torch.testing.assert_close(list(run(*third)), list(iteration(*third)))


def test_a_tied_view_is_then_refused_and_not_untied(monkeypatch):
    model = nn.Linear(2, 2)
    model.tied = model.weight.t()
    monkeypatch.setattr(tensors, "knows_bases", lambda: False)
    assert copy_model(nn.Linear(2, 2)).weight.shape == (2, 2)
    with pytest.raises(RuntimeError, match="lacks or has changed"):
        copy_model(model)


def test_a_buffer_is_then_refused_and_not_taken_for_a_constant(monkeypatch):
    model = nn.Sequential(nn.BatchNorm1d(2))
    monkeypatch.setattr(tensors, "counts_writes", lambda: False)
    assert len(find_roles(model, lambda _: None).statistics) == 3
    model.register_buffer("seen", torch.zeros(1))
    with pytest.raises(RuntimeError, match="lacks or has changed"):
        find_roles(model, lambda copy: copy.seen.add_(0))
