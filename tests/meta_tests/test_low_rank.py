"""MAML on a chain of dense layers, where a task keeps the factors of its steps."""

from functools import partial

import pytest
import torch.nn.functional as F
from meta_tests.test_maml_support import (
    assert_gradient_of,
    fine_tuned,
    gradients,
    listed,
    regression_tasks,
)
from torch import nn
from torch.testing import assert_close

import meta
from meta.algorithms.low_rank import LowRankSGD
from meta.algorithms.task_loss import TaskLoss


def wide(*middle, bias=True):
    middle = middle or (nn.Tanh(), nn.Linear(32, 32, bias), nn.GELU())
    return nn.Sequential(nn.Linear(2, 32, bias), *middle, nn.Linear(32, 1)).double()


def frozen(*names):
    model = wide()
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return model


def hooked():
    model = wide()
    model[2].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


def sgd(**settings):
    return partial(meta.MAML, inner=partial(meta.optim.SGD, **settings))


class Shrinking(meta.MAML):
    def _adapted(self, task, steps):
        return {name: 0.9 * weight for name, weight in super()._adapted(task, steps).items()}


class DoubledLoss(TaskLoss):
    def loss(self, params, batch):
        return 2 * super().loss(params, batch)


class Doubling(meta.MAML):
    def _task(self, chunk):
        return DoubledLoss(self.model, self.loss_fn, chunk, self.batch_norm)


def with_loss(loss_fn):
    return lambda model, _, **options: meta.MAML(model, loss_fn, **options)


CASES = {
    "a loss that writes": (True, wide, with_loss(lambda out, y: F.mse_loss(out.div_(4), y))),
    "a loss that mixes": (True, wide, with_loss(lambda out, y: (out - y).logsumexp(0).sum())),
    "own adaptation": (False, wide, Shrinking),
    "own task loss": (False, wide, Doubling),
    "plain": (True, wide, meta.MAML),
    "first order": (True, wide, partial(meta.MAML, first_order=True)),
    "anil": (True, wide, partial(meta.ANIL, head="2")),
    "no bias": (True, partial(wide, bias=False), meta.MAML),
    "frozen bias and layer": (True, partial(frozen, "2.bias", "0.weight", "0.bias"), meta.MAML),
    "in place": (True, lambda: wide(nn.ReLU(True), nn.Linear(32, 32), nn.ReLU(True)), meta.MAML),
    "frozen weight": (False, partial(frozen, "0.weight"), meta.MAML),
    "repeated layer": (False, lambda: wide(*[nn.Linear(32, 32), nn.Tanh()] * 2), meta.MAML),
    "softmax": (False, lambda: wide(nn.Linear(32, 32), nn.Softmax(1)), meta.MAML),
    "hook": (False, hooked, meta.MAML),
    "narrow": (False, lambda: wide(nn.Tanh()), meta.MAML),
    "momentum": (False, wide, sgd(momentum=0.5)),
    "decay": (False, wide, sgd(weight_decay=0.5)),
    "adam": (False, wide, partial(meta.MAML, inner="adam")),
}


@pytest.fixture
def uses(monkeypatch):
    seen, stock = [], LowRankSGD.query_loss
    monkeypatch.setattr(LowRankSGD, "query_loss", lambda *args: seen.append(1) or stock(*args))
    return seen


@pytest.mark.parametrize(("applies", "build", "algorithm"), CASES.values(), ids=CASES)
def test_a_stack_gives_the_results_of_a_loop(applies, build, algorithm, uses):
    learner = partial(algorithm, build(), F.mse_loss, lr=0.05, steps=3)
    stacked, tasks = learner(), regression_tasks()
    assert_close(gradients(stacked, *tasks), gradients(learner(chunk_size=1), *tasks))
    assert stacked.vectorized
    assert bool(uses) == applies


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_the_meta_gradient_matches_finite_differences(steps, uses):
    model, (support, query) = wide(), regression_tasks()
    meta.MAML(model, F.mse_loss, lr=0.05, steps=steps).backward(support, query)

    def objective():
        return sum(
            F.mse_loss(fine_tuned(model, F.mse_loss, task, 0.05, steps)(x), y) / 3
            for task, (x, y) in zip(listed(support), listed(query), strict=True)
        )

    assert_gradient_of(objective, model)
    assert uses


def test_a_device_gives_the_cpus_results(device, uses):
    learner = meta.MAML(wide().float(), F.mse_loss, lr=0.05, steps=2)
    tasks = [tuple(x.float() for x in pair) for pair in regression_tasks()]
    expected = gradients(learner, *tasks)
    learner.zero_grad()
    found = gradients(learner.to(device), *(tuple(x.to(device) for x in pair) for pair in tasks))
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False)
    assert learner.vectorized
    assert len(uses) == 2


def test_a_model_that_hides_parameters_does_not_adapt_them():
    class Hiding(nn.Sequential):
        def named_parameters(self, *args, **kwargs):
            return ((n, p) for n, p in super().named_parameters(*args, **kwargs) if n != "2.bias")

    model, tasks = wide(), regression_tasks()
    found = meta.MAML(Hiding(*model), F.mse_loss, lr=0.05, steps=3).backward(*tasks)
    model[2].bias.requires_grad_(False)
    assert_close(found, meta.MAML(model, F.mse_loss, lr=0.05, steps=3).backward(*tasks))
