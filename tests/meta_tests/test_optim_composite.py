"""Parameter groups and rate schedules, against torch's groups and `LambdaLR`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from meta_tests.test_optim import in_float64  # noqa: F401
from meta_tests.test_torch_optimizers import assert_same, batches, network, torch_kinds, train
from torch import nn

import meta
from meta.optim import SGD, Adafactor, Adam, Grouped, NAdam, Scheduled, from_torch


def halving(step):
    return 0.5**step


@torch_kinds
def test_a_schedule_follows_lambda_lr(kind, settings, in_float64):  # noqa: F811
    (model, rule, params), data = network(), batches(4)
    groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[4].parameters()}]
    theirs = kind(groups, lr=0.1, **settings)
    ours, state = from_torch(theirs, model)
    found = meta.adapt(rule, params, data, Scheduled(ours, halving), state=state)
    scheduler = torch.optim.lr_scheduler.LambdaLR(theirs, halving)
    for batch in data:
        train(model, theirs, [batch])
        scheduler.step()
    assert_same(found, params)


def test_groups_of_several_kinds_each_follow_their_own_schedule(in_float64):  # noqa: F811
    (model, rule, params), data = network(), batches(4)
    groups = {
        "4.bias": None,
        "*.bias": Scheduled(SGD(0.1), [1.0, 3.0]),
        ("4", "unused"): Scheduled(Adam({"4.weight": 0.1}), halving),
        "*": NAdam(0.1),
    }
    found = meta.adapt(rule, params, data, Scheduled(Grouped(groups), lambda step: step + 1))
    for_bias, for_head = torch.optim.SGD([model[0].bias]), torch.optim.Adam([model[4].weight])
    theirs = for_bias, for_head, torch.optim.NAdam([model[0].weight])
    for step, (inputs, targets) in enumerate(data):
        model.zero_grad()
        F.mse_loss(model(inputs), targets).backward()
        for optimizer, factor in zip(theirs, (3 if step else 1, 0.5**step, 1), strict=True):
            optimizer.param_groups[0]["lr"] = 0.1 * factor * (step + 1)
            optimizer.step()
    assert_same(found, params)


def test_a_group_without_a_schedule_does_not_hold_back_anothers():
    start = {"a": torch.zeros(()), "b": torch.zeros(())}
    optimizer = Grouped({"a": Scheduled(SGD(1.0), halving), "b": SGD(1.0)})
    found = meta.adapt(lambda *_: dict.fromkeys(start, torch.ones(())), start, range(4), optimizer)
    assert (found["a"], found["b"]) == (-1.875, -4)


def test_factors_have_their_gradients_at_zero_too(in_float64):  # noqa: F811
    (_, rule, params), data = network(), batches(4)

    def final(factors):
        return meta.adapt(rule, params, data, Scheduled(Adam(0.1), factors))["0.weight"]

    assert torch.autograd.gradcheck(final, torch.tensor([1.0, 0.0, 0.5], requires_grad=True))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grouped({"haed": SGD(0.1), "*": None}), "'haed' matches no parameter"),
        (lambda: Grouped({("0", "4.b"): SGD(0.1), "*": None}), "'4.b' matches no parameter"),
        (lambda: Grouped({"*": SGD(0.1), "4": None}), "Earlier groups take every parameter"),
        (lambda: Grouped({"0": SGD(0.1)}), "'4.weight' has a gradient, but is in no group"),
        (lambda: Grouped({"*": 0.1}), "needs one of meta.optim"),
        (lambda: Grouped({0: SGD(0.1)}), "must be a name"),
        (lambda: Grouped([SGD(0.1)]), "must be a dict"),
        (lambda: Scheduled(SGD, halving), "needs one of meta.optim"),
        (lambda: Scheduled(SGD(0.1), 0.5), "factors must be"),
        (lambda: Scheduled(SGD(0.1), []), "factors must be"),
        (lambda: Scheduled(SGD(0.1), [1, -1]), "factor for step 1"),
    ],
)
def test_bad_groups_and_schedules_are_refused(build, message):
    _, rule, params = network()
    with pytest.raises((TypeError, ValueError), match=message):
        meta.adapt(rule, params, batches(2), build())


def composite(lr):
    return Scheduled(Grouped({"4": SGD(lr, momentum=0.5), "*": NAdam(lr, eps=0.01)}), halving)


def tasks():
    return [(x, x[..., :1].sin()) for x in torch.randn(2, 3, 5, 3)]


@pytest.mark.parametrize("algorithm", [meta.MAML, meta.Reptile, meta.MetaSGD, meta.MAMLPlusPlus])
def test_a_learner_takes_them_vectorised(algorithm, in_float64):  # noqa: F811
    (model, rule, params), (support, query) = network(), tasks()
    build = partial(algorithm, loss_fn=F.mse_loss, lr=0.1, steps=3, inner=composite)
    stacked, looped = build(model), build(copy.deepcopy(model), chunk_size=1)
    assert_same(stacked.backward(support, query), looped.backward(support, query))
    assert stacked.vectorized
    assert_same(*([p.grad for p in each.parameters()] for each in (stacked, looped)))
    task = support[0][0], support[1][0]
    assert_same(stacked.adapt(task), meta.adapt(rule, params, [task] * 3, composite(0.1)))


def test_one_member_that_is_not_elementwise_makes_the_whole_so():
    assert not Scheduled(Grouped({"a": SGD(0.1), "*": Adafactor(0.1)}), halving).elementwise


@pytest.mark.parametrize("as_function", [False, True])
def test_a_learner_learns_a_schedule_that_it_owns(as_function, in_float64):  # noqa: F811
    factors, data = nn.Parameter(torch.tensor([1.0, 0.5])), tasks()
    schedule = (lambda step: factors[1] if step else 1.0) if as_function else factors

    def inner(lr):
        return Grouped({"4": Scheduled(SGD(lr), schedule), "*": None})

    learner = meta.MAML(network()[0], F.mse_loss, lr=0.1, steps=2, inner=inner)
    with pytest.raises(ValueError, match="reaches the learner's parameters only"):
        learner.backward(*data)
    learner.factors = factors
    learner.backward(*data)
    slope, losses = factors.grad[1].item(), []
    for value in (0.5 + 1e-6, 0.5 - 1e-6):
        factors.detach()[1] = value
        losses.append(learner.backward(*data).item())
    assert slope == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("member", "message"), [(SGD(0.1, weight_decay=0.1), "weight_decay"), (None, "frozen")]
)
def test_implicit_maml_refuses_a_group_that_moves_its_solution(member, message):
    def inner(lr):
        return Scheduled(Grouped({"4": member, "*": SGD(lr)}), halving)

    with pytest.raises(ValueError, match=message):
        meta.ImplicitMAML(network()[0], F.mse_loss, lr=0.1, steps=2, inner=inner)


@pytest.mark.parametrize(
    "kind", [torch.optim.ASGD, torch.optim.NAdam, torch.optim.Adamax, torch.optim.Adadelta]
)
def test_a_torch_optimizer_on_a_device_goes_on_under_a_learned_schedule(kind, device):
    def factors_gradient(place):
        model = network()[0].to(place)
        data = [(x.to(place), y.to(place)) for x, y in batches(2)]
        theirs = kind([{"params": model[at].parameters()} for at in (0, 4)], 0.1, foreach=False)
        train(model, theirs, data)
        ours, state = from_torch(theirs, model)
        rule, factors = meta.LossGradient(model, F.mse_loss), torch.ones(2, device=place)
        ours = Scheduled(ours, factors.requires_grad_())
        adapted = meta.adapt(rule, dict(model.named_parameters()), data, ours, state=state)
        return torch.autograd.grad(rule.loss(adapted, data[0]), factors)[0].cpu()

    torch.testing.assert_close(factors_gradient(device), factors_gradient("cpu"))


def test_a_schedule_keeps_what_a_subclass_takes_in_its_own_init():
    class Clipped(meta.optim.SGD):
        def __init__(self, lr, bound=100.0, **settings):
            super().__init__(lr, **settings)
            self.bound = bound

        def _step_one(self, weight, grad, *rest):
            return super()._step_one(weight, grad.clamp(max=self.bound), *rest)

    optimizer = meta.optim.Scheduled(Clipped(1.0, bound=2.0), [1.0, 0.5])
    found = meta.adapt(
        lambda *_: {"w": torch.tensor(5.0)}, {"w": torch.zeros(())}, [0, 1], optimizer
    )
    assert found["w"] == -3
