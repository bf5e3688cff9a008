"""The grouped convolutions of stacked tasks, and `meta.check`, on a second device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import meta
from meta.ops import convolution
from meta.ops.dispatch import map_tasks
from meta.ops.layout import free_layout

TASKS = 3


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_stacked_tasks_are_one_grouped_convolution_with_the_right_meta_gradient(
    device, rank, monkeypatch
):
    conv, norm, pool = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "BatchNorm", "MaxPool"))
    model = nn.Sequential(conv(2, 4, 3, padding=1), norm(4), nn.Tanh(), pool(2), conv(4, 2, 2))
    support, query = torch.randn(2, TASKS, 5, 2, *[4] * rank)

    def meta_gradient(run, params, support, query):
        grads = torch.autograd.grad(
            run(params, support).sin().sum(), list(params.values()), create_graph=True
        )
        adapted = {name: p - 0.1 * g for (name, p), g in zip(params.items(), grads, strict=True)}
        return torch.autograd.grad(run(adapted, query).sin().sum(), list(params.values()))

    own = dict(model.named_parameters())
    stock = [
        meta_gradient(lambda p, x: torch.func.functional_call(model, p, x), own, *task)
        for task in zip(support, query, strict=True)
    ]

    groups, kernel = [], convolution.convolution_backward

    def counted(*args):
        groups.append(args[-2])
        return kernel(*args)

    def stacked(params, inputs):
        with free_layout():
            return map_tasks(lambda *a: meta.functional_forward(there, *a), TASKS, (params, inputs))

    monkeypatch.setattr(convolution, "convolution_backward", counted)
    there = copy.deepcopy(model).to(device)
    params = {name: p.expand(TASKS, *p.shape) for name, p in there.named_parameters()}
    found = meta_gradient(stacked, params, support.to(device), query.to(device))
    assert set(groups) == {TASKS}
    expected = [torch.stack(each) for each in zip(*stock, strict=True)]
    assert_close([grad.cpu() for grad in found], expected, atol=1e-3, rtol=1e-3)


def test_check_holds_dropout_fixed_and_finds_a_wrong_derivative(device):
    model = nn.Sequential(nn.Conv2d(2, 4, 2, groups=2), nn.Dropout(), nn.BatchNorm2d(4)).to(device)
    x = torch.randn(3, 2, 3, 3, device=device)
    assert meta.check(model, x).ok
    model.register_forward_hook(lambda layer, args, output: output + F.silu(output).detach())
    assert not meta.check(model, x, order=1).ok
