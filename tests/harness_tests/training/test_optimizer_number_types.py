"""The factory's optimizers and their twins, on half-precision and complex weights."""

import copy
from importlib.util import find_spec

import pytest
import torch
from torch import nn

import meta
from harness import InputError, OptimizerConfig, build_optimizer
from harness.core.trees import pack, unpack
from harness.training.optimizers import OPTIMIZERS, build_twin

pytestmark = pytest.mark.filterwarnings("ignore:.*[Pp]aged")

HALVES = torch.float16, torch.bfloat16


def built(model, name, **settings):
    library = "transformers" if name == "adafactor" else "torch"
    if not find_spec("bitsandbytes" if "8bit" in name or "paged" in name else library):
        pytest.skip("needs the optim extra")
    return build_optimizer(model, OptimizerConfig(optimizer=name, **settings))


def squared_error(outputs, targets):
    return (outputs - targets).abs().square().mean()


def problem(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2)).bfloat16()
    x = torch.randn(32, 8).bfloat16()
    x[:, 0] = 0  # A gradient of zero, which only epsilon keeps from 0 / 0.
    return model.to(dtype), (x.to(dtype), x[:, 1:3].to(dtype))


def train(model, optimizer, batch, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        squared_error(model(batch[0]), batch[1]).backward()
        optimizer.step()
    return flat(model.parameters())


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", list(OPTIMIZERS))
def test_half_precision_trains_near_float32(name, dtype):
    # Steps this small are lost, one by one, in bfloat16's rounding.
    rate = OPTIMIZERS[name].default_rate / 4
    reference, batch = problem(torch.float32)
    start = flat(reference.parameters())
    expected = train(reference, built(reference, name, learning_rate=rate), batch, 40)

    model, batch = problem(dtype)
    twin = build_twin(model, OptimizerConfig(optimizer=name, learning_rate=rate))
    rule, params = meta.LossGradient(model, squared_error), dict(model.named_parameters())
    replayed = flat(meta.adapt(rule, params, [batch] * 40, twin).values())
    real = train(model, built(model, name, learning_rate=rate), batch, 40)
    for weights in (real, replayed):
        assert weights.dtype == dtype
        assert (weights - expected).norm() < 0.06 * (expected - start).norm()


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_resumes_exactly(dtype):
    model, batch = problem(dtype)
    optimizer = built(model, "adam")
    optimizer.param_groups[0]["lr"] = 0.003
    train(model, optimizer, batch, 3)
    other = copy.deepcopy(model)
    resumed = built(other, "adam")
    resumed.load_state_dict(copy.deepcopy(unpack(pack(optimizer.state_dict()))))
    assert torch.equal(train(other, resumed, batch, 3), train(model, optimizer, batch, 3))


def test_half_precision_follows_schedulers_new_groups_closures_and_written_weights():
    model = nn.Linear(1, 1).half()
    optimizer = built(model, "sgd", learning_rate=0.5)
    extra = nn.Parameter(torch.ones(1).half())
    optimizer.add_param_group({"params": extra, "lr": 1.0})
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    nn.init.ones_(model.weight)
    optimizer.step(lambda: (model.weight.sum() + extra.sum()).backward())
    assert (model.weight.item(), extra.item()) == (0.75, 0.5)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("simple", torch.optim.SGD),
        ("sgd", torch.optim.SGD),
        ("adam", torch.optim.Adam),
        ("adamw", torch.optim.AdamW),
        ("adagrad", torch.optim.Adagrad),
        ("rmsprop", torch.optim.RMSprop),
    ],
)
def test_complex_weights_step_as_in_torch(name, reference):
    model = nn.Linear(3, 2, bias=False, dtype=torch.complex128)
    other, x = copy.deepcopy(model), torch.randn(5, 3, dtype=torch.complex128)
    batch, decay = (x, x[:, :2]), 0.0 if name == "simple" else 0.1
    config = OptimizerConfig(optimizer=name, learning_rate=0.05, weight_decay=decay)
    expected = train(other, reference(other.parameters(), 0.05, weight_decay=decay), batch, 4)
    rule, params = meta.LossGradient(model, squared_error), dict(model.named_parameters())
    replayed = meta.adapt(rule, params, [batch] * 4, build_twin(model, config))
    torch.testing.assert_close(flat(replayed.values()), expected)
    torch.testing.assert_close(train(model, build_optimizer(model, config), batch, 4), expected)


@pytest.mark.parametrize("build", [build_optimizer, build_twin])
@pytest.mark.parametrize("name", ["adafactor", "adamw_8bit", "paged_adamw"])
def test_an_optimizer_that_knows_no_complex_weights_refuses_them(name, build):
    with pytest.raises(InputError, match=f"'{name}' cannot step the complex weight 'weight'"):
        build(nn.Linear(1, 1, dtype=torch.complex64), OptimizerConfig(optimizer=name))
