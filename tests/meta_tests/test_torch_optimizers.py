"""`adapt` with a state, and with a torch optimizer, against that optimizer's own steps."""

import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from meta_tests.test_optim import TWINS, in_float64  # noqa: F401
from torch import nn

import meta
from meta import optim
from meta.optim.conversion import _step_hook_tables

pytestmark = pytest.mark.usefixtures("in_float64")
torch_kinds = pytest.mark.parametrize(
    ("kind", "settings"), [twin[1:] for twin in TWINS if twin[0] is not optim.Adafactor]
)


def network():
    """It has a layer that is used twice, and a parameter that is never used."""
    torch.manual_seed(0)
    twice = nn.Linear(3, 3)
    model = nn.Sequential(twice, nn.Tanh(), twice, nn.Tanh(), nn.Linear(3, 1))
    model.unused = nn.Parameter(torch.ones(2))
    return model, meta.LossGradient(model, F.mse_loss), dict(model.named_parameters())


def batches(count):
    return [(x, x[:, :1].sin()) for x in torch.randn(count, 5, 3)]


def train(model, optimizer, data, loss_fn=F.mse_loss):
    for inputs, targets in data:
        model.zero_grad()
        loss_fn(model(inputs), targets).backward()
        optimizer.step()


def two_groups(kind, model, **settings):
    """The last bias is in neither."""
    groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": [model[4].weight]}]
    return kind(groups, lr=0.1, **settings)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


@torch_kinds
def test_goes_on_from_a_torch_optimizer_and_leaves_it_untouched(kind, settings):
    model, rule, params = network()
    theirs = two_groups(kind, model, **settings)
    for _ in range(3):
        data, before = batches(3), copy.deepcopy(theirs.state_dict())
        found = meta.adapt(rule, params, data, theirs)
        assert theirs.state_dict()["param_groups"] == before["param_groups"]
        assert_same(theirs.state_dict()["state"], before["state"])
        train(model, theirs, data)
        assert_same(found, params)


@torch_kinds
def test_two_calls_that_pass_the_state_on_equal_one_with_their_gradients(kind, settings):
    (model, rule, params), data = network(), batches(4)
    theirs = kind(model.parameters(), lr=0.1, **settings)
    half, state = meta.adapt(rule, params, data[:2], theirs, return_state=True)
    results = [meta.adapt(rule, half, data[2:], theirs, state=state)]
    results.append(meta.adapt(rule, params, data, theirs))
    assert_same(*results)
    assert_same(*(torch.autograd.grad(rule.loss(r, data[0]), model[0].weight) for r in results))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.ASGD, torch.optim.Adagrad])
@pytest.mark.parametrize(("dtype", "error"), [(torch.complex128, 1e-12), (torch.bfloat16, 0.02)])
def test_the_state_of_complex_and_half_precision_weights_is_taken(kind, dtype, error):
    weight, grads = nn.Parameter(torch.ones(4, dtype=dtype)), torch.randn(4, 4, dtype=dtype)
    theirs = kind([weight], lr=0.1)
    for step, grad in enumerate(grads):
        if step == 3:
            ours, state = optim.from_torch(theirs, {"w": weight})
            found = meta.adapt(lambda _, g: {"w": g}, {"w": weight}, [grad], ours, state=state)
        weight.grad = grad
        theirs.step()
    torch.testing.assert_close(found["w"], weight, rtol=0, atol=error)


def test_a_converted_optimizer_does_not_follow_the_original_or_its_scheduler():
    (model, rule, params), data = network(), batches(2)
    theirs = torch.optim.Adam(model.parameters(), torch.tensor(0.1), decoupled_weight_decay=True)
    theirs.param_groups[0].update(weight_decay=0.5, name="all")
    scheduler = torch.optim.lr_scheduler.StepLR(theirs, 1, gamma=0.5)
    train(model, theirs, data)
    scheduler.step()
    (ours, state), start = optim.from_torch(theirs, model), copy.deepcopy(params)
    train(model, theirs, data)
    scheduler.step()
    assert (type(ours), ours.lr) == (optim.AdamW, 0.05)
    assert_same(meta.adapt(rule, start, data, ours, state=state), params)


def test_overridden_settings_have_the_gradients_of_torchs_own_steps():
    data = batches(3)

    def by_torch(values):
        model, _, params = network()
        theirs = two_groups(torch.optim.Adam, model)
        train(model, theirs, data[:1])
        for group, betas in zip(theirs.param_groups, values[1:].view(2, 2).tolist(), strict=True):
            group.update(lr=values[0].item(), betas=betas)
        train(model, theirs, data)
        return sum(weight.sin().sum() for weight in params.values())

    model, rule, params = network()
    theirs = two_groups(torch.optim.Adam, model)
    train(model, theirs, data[:1])
    values = torch.tensor([0.3, 0.9, 0.99, 0.8, 0.7], requires_grad=True)
    betas = [tuple(values[1:3]), tuple(values[3:])]
    ours, state = optim.from_torch(theirs, model, lr=values[0], betas=betas)
    adapted = meta.adapt(rule, params, data, ours, state=state)
    sum(weight.sin().sum() for weight in adapted.values()).backward()
    slopes = [(by_torch(values + h) - by_torch(values - h)) / 2e-6 for h in 1e-6 * torch.eye(5)]
    torch.testing.assert_close(values.grad, torch.stack(slopes), rtol=1e-5, atol=1e-8)


def test_settings_may_change_at_each_step_and_be_written_back_to_torch():
    (model, rule, params), data = network(), batches(3)
    theirs, betas = two_groups(torch.optim.Adam, model), torch.rand(3, 2).requires_grad_()
    weights, state = params, optim.from_torch(theirs, model)[1]
    for batch, pair in zip(data, betas, strict=True):
        ours = optim.from_torch(theirs, model, betas=tuple(pair))[0]
        weights, state = meta.adapt(rule, weights, [batch], ours, state=state, return_state=True)
    assert torch.autograd.grad(rule.loss(weights, data[0]), betas)[0].all()
    for batch, pair in zip(data, betas, strict=True):
        for group in theirs.param_groups:
            group["betas"] = tuple(pair.tolist())
        train(model, theirs, [batch])
    assert_same(weights, params)


def test_a_tensor_in_a_group_and_adagrads_first_sum_are_learned():
    (model, rule, params), data = network(), batches(2)

    def final(rate, first_sum):
        theirs = torch.optim.Adagrad(model.parameters())
        theirs.param_groups[0]["lr"] = rate
        ours, state = optim.from_torch(theirs, model, initial_accumulator_value=first_sum)
        return meta.adapt(rule, params, data, ours, state=state)["4.bias"]

    settings = [torch.tensor(0.1, requires_grad=True) for _ in range(2)]
    assert all(torch.autograd.grad(final(*settings), settings))
    assert torch.autograd.gradcheck(final, settings)


def test_copies_and_a_part_of_the_weights_are_named_by_the_rules_model():
    (model, rule, params), data = network(), batches(2)
    theirs, head = torch.optim.Adam(model.parameters(), 0.1), {"4.bias": params["4.bias"].clone()}
    assert_same(meta.adapt(rule, head, data, theirs), meta.adapt(rule, head, data, optim.Adam(0.1)))
    found, expected = (meta.MAMLGradient(rule, o)(params, data) for o in (theirs, optim.Adam(0.1)))
    assert_same(found, expected)
    with pytest.raises(ValueError, match=r"from_torch\(optimizer, model\)"):
        meta.adapt(lambda *args: rule(*args), copy.deepcopy(params), data, theirs)


def test_a_rule_may_change_the_gradients_of_a_torch_optimizer():
    (model, rule, params), data = network(), batches(2)
    theirs = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    found = meta.adapt(lambda *x: {n: g / 5 for n, g in rule(*x).items()}, params, data, theirs)
    train(model, theirs, data, lambda *x: F.mse_loss(*x) / 5)
    assert_same(found, params)


class Renamed(torch.optim.AdamW):
    pass


class OwnStep(torch.optim.SGD):
    @functools.wraps(torch.optim.SGD.step)
    def step(self, closure=None):
        return super().step(closure)


def changed(change):
    def build(params):
        optimizer = torch.optim.SGD(params, 0.1)
        change(optimizer)
        return optimizer

    return build


def test_a_subclass_with_torchs_step_is_taken():
    model = network()[0]
    assert (
        type(optim.from_torch(Renamed(model.parameters(), foreach=True), model)[0]) is optim.AdamW
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (torch.optim.LBFGS, "LBFGS has no differentiable form"),
        (torch.optim.Adafactor, "Adafactor has no differentiable form"),
        (OwnStep, "OwnStep has a step of its own"),
        (changed(lambda o: setattr(o, "step", lambda: None)), "SGD has a step of its own"),
        (changed(lambda o: o.register_step_pre_hook(print)), "step hook"),
        (changed(lambda o: o.register_step_post_hook(print)), "step hook"),
        (changed(lambda o: o.param_groups[0].update(maximize=True)), "maximize=True"),
        (changed(lambda o: o.defaults.update(cautious=True)), "cautious=True"),
        (changed(lambda o: o.param_groups[0]["params"].append(torch.ones(1))), "name is unknown"),
        (changed(lambda o: o.state[o.param_groups[0]["params"][0]].update(slow=1)), "slow"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(build, message):
    model, rule, params = network()
    with pytest.raises((TypeError, ValueError), match=message):
        meta.adapt(rule, params, batches(1), build(model.parameters()))


def test_a_torch_that_hides_its_step_hooks_is_refused(monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, "register_step_pre_hook", lambda *_: None)
    _step_hook_tables.cache_clear()
    model = network()[0]
    with pytest.raises(RuntimeError, match="step hooks"):
        optim.from_torch(torch.optim.SGD(model.parameters()), model)


def test_a_bad_override_is_refused():
    model = network()[0]
    with pytest.raises(TypeError, match="no setting 'momentum'"):
        optim.from_torch(torch.optim.Adam(model.parameters()), model, momentum=0.9)
    with pytest.raises(ValueError, match="lr has 3 values, but there are 2 groups"):
        optim.from_torch(two_groups(torch.optim.Adam, model), model, lr=[0.1] * 3)


@pytest.mark.parametrize(
    "other", [optim.SGD(0.1, momentum=0.9), optim.RMSprop(0.1), optim.Adamax(0.1), optim.NAdam(0.1)]
)
def test_another_optimizers_state_is_refused(other):
    (_, rule, params), data = network(), batches(1)
    _, state = meta.adapt(rule, params, data, optim.Adam(0.1), return_state=True)
    with pytest.raises(ValueError, match="another optimizer's"):
        meta.adapt(rule, params, data, other, state=state)
    with pytest.raises(KeyError, match="state has no entry"):
        meta.adapt(rule, params, data, other, state={})


def test_a_state_is_saved_and_resumed_with_its_place_in_the_schedule():
    (_, rule, params), data, file = network(), batches(4), io.BytesIO()
    optimizer = optim.Scheduled(optim.NAdam(0.1), lambda step: 0.5**step)
    run = functools.partial(meta.adapt, rule, optimizer=optimizer, differentiable=False)
    torch.save(run(params, data[:2], return_state=True), file)
    half, state = torch.load(io.BytesIO(file.getvalue()))
    assert_same(run(half, data[2:], state=state), run(params, data))
