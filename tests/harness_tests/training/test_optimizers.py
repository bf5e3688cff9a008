import copy
import importlib.util
import math
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import scenarios
from harness import FederationConfig, InputError, OptimizerConfig, SimpleOptimizer, build_optimizer
from harness.core.errors import MissingExtraError
from harness.core.trees import pack, unpack
from harness.training.optimizers import OPTIMIZERS, build_twin
from harness.training.optimizers.libraries import import_bitsandbytes

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on CPU")

CLASSES = {
    "simple": "harness.SimpleOptimizer",
    "sgd": "torch.SGD",
    "adam": "torch.Adam",
    "adamw": "torch.AdamW",
    "adamw_torch": "torch.AdamW",
    "adamw_torch_fused": "torch.AdamW",
    "adamw_8bit": "bitsandbytes.AdamW8bit",
    "paged_adamw_8bit": "bitsandbytes.PagedAdamW8bit",
    "paged_adamw": "bitsandbytes.PagedAdamW",
    "paged_adamw_32bit": "bitsandbytes.PagedAdamW32bit",
    "adafactor": "transformers.Adafactor",
    "adagrad": "torch.Adagrad",
    "rmsprop": "torch.RMSprop",
}
UNUSUAL = {
    "weight_decay": 0.3,
    "adam_beta1": 0.0,
    "adam_beta2": 0.8,
    "adam_epsilon": 1e-2,
    "sgd_momentum": 0.5,
}


@pytest.fixture(params=CLASSES)
def name(request):
    library = CLASSES[request.param].split(".")[0]
    if not importlib.util.find_spec(library):
        pytest.skip(f"needs {library}")
    return request.param


def unusual(name):
    settings = {key: UNUSUAL[key] for key in OPTIMIZERS[name].honours}
    return OptimizerConfig(optimizer=name, learning_rate=0.01, **settings)


def network():
    # bitsandbytes keeps 8-bit state from 4,096 elements up.
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Conv2d(2, 3, 2))


def weights_of(model):
    return {key: weight.detach().clone() for key, weight in model.named_parameters()}


def random_step(model, optimizer, seed):
    generator = torch.Generator().manual_seed(seed)
    grads = {k: torch.randn(w.shape, generator=generator) for k, w in model.named_parameters()}
    for key, weight in model.named_parameters():
        weight.grad = grads[key].clone()
    optimizer.step()
    return grads


def test_each_name_in_any_case_builds_its_librarys_class(name):
    assert set(CLASSES) == set(OPTIMIZERS)
    built = type(build_optimizer(nn.Linear(1, 1), OptimizerConfig(optimizer=name.upper())))
    assert f"{built.__module__.split('.')[0]}.{built.__name__}" == CLASSES[name]


@pytest.mark.parametrize("configure", [unusual, lambda name: OptimizerConfig(optimizer=name)])
def test_the_twin_follows_the_real_optimizer_step_for_step(name, configure):
    model, config = network(), configure(name)
    optimizer, twin = build_optimizer(model, config), build_twin(model, config)
    start = params = weights_of(model)
    state = twin.init(params)
    for seed in range(5):
        params, state = twin.step(params, random_step(model, optimizer, seed), state)
        errors = [
            (params[k] - w).norm() / (start[k] - w).norm() for k, w in weights_of(model).items()
        ]
        assert max(errors) < (2e-4 if OPTIMIZERS[name].exact_twin else 0.05)
    assert (max(errors) < 2e-4) == OPTIMIZERS[name].exact_twin


def test_stored_state_resumes_bit_for_bit(name):
    model = network()
    optimizer = build_optimizer(model, unusual(name))
    random_step(model, optimizer, 0)
    resumed = copy.deepcopy(model)
    fresh = build_optimizer(resumed, unusual(name))
    stored = safetensors.torch.save(pack(optimizer.state_dict()))
    fresh.load_state_dict(unpack(safetensors.torch.load(stored)))
    random_step(model, optimizer, 1)
    random_step(resumed, fresh, 1)
    torch.testing.assert_close(weights_of(resumed), weights_of(model), rtol=0, atol=0)


def test_every_name_trains_a_flower_client(name, tmp_path):
    config = FederationConfig(
        model="mlp",
        clients=1,
        rounds=2,
        max_examples=128,
        training={"batch_size": 32, "optimizer": {"optimizer": name}},
    )
    first, second = scenarios.federate(config, tmp_path / "run").rounds()
    assert second["loss"] < first["loss"] < math.log(10)


@pytest.mark.parametrize("size", [1, 64])
def test_decay_at_a_zero_gradient_spares_biases_norms_and_frozen_weights(name, size):
    if name == "simple":
        with pytest.raises(InputError, match="weight_decay"):
            OptimizerConfig(optimizer=name, weight_decay=0.1)
        return
    model = nn.Sequential(nn.Linear(size, size), nn.BatchNorm1d(2), nn.RMSNorm(2), nn.Linear(1, 1))
    for weight in model.parameters():
        nn.init.ones_(weight).grad = torch.zeros_like(weight)
    model[3].requires_grad_(False)
    config = OptimizerConfig(optimizer=name, learning_rate=0.1, weight_decay=0.1)
    build_optimizer(model, config).step()
    # Where decay joins the gradient, an adaptive rule normalises it.
    expected = {"adam": 0.9, "adagrad": 0.9, "rmsprop": 0.0}.get(name, 0.99)
    decayed, *others = weights_of(model).values()
    torch.testing.assert_close(decayed, torch.full_like(decayed, expected))
    assert all((weight == 1).all() for weight in others)


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.parametrize("rearrange", [lambda g: g.to_sparse(1), lambda g: g.T.contiguous().T])
def test_sparse_and_transposed_gradients_step_as_plain_ones(name, rearrange, with_closure):
    grad, start, results = torch.randn(5, 3), nn.Embedding(5, 3), []
    grad[2] = 0
    for given in (grad, rearrange(grad)):
        model = copy.deepcopy(start)
        optimizer = build_optimizer(model, unusual(name))

        def closure(model=model, given=given):
            model.weight.grad = given.clone()
            return 7

        for _ in range(2):
            if with_closure:
                assert optimizer.step(closure) == 7
            else:
                closure()
                optimizer.step()
        results.append(model.weight)
    torch.testing.assert_close(*results)
    assert not torch.equal(results[0], start.weight)


def test_kernels_are_fused_only_where_the_parameters_allow():
    config = OptimizerConfig(optimizer="adamw_torch_fused")
    assert build_optimizer(nn.Linear(1, 1), config).defaults["fused"]
    for model in (nn.Linear(1, 1, device="meta"), nn.Linear(1, 1, dtype=torch.complex64)):
        assert not build_optimizer(model, config).defaults["fused"]


@pytest.mark.parametrize(
    ("optimizer", "rate"), [("SGD", 0.1), ("simple", 0.1), ("AdamW", 1e-3), ("adagrad", 1e-2)]
)
def test_the_default_rate_goes_by_kind(optimizer, rate):
    config = OptimizerConfig(optimizer=optimizer)
    assert config.learning_rate == rate
    assert OptimizerConfig(**config.model_dump()) == config
    assert OptimizerConfig(optimizer=optimizer, learning_rate=0).learning_rate == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"optimizer": "adam", "sgd_momentum": 0.9}, "sgd_momentum: .*'adam' cannot honour"),
        ({"optimizer": "sgd", "adam_beta1": 0.9}, "adam_beta1"),
        ({"optimizer": "adafactor", "adam_epsilon": 1e-6}, "adam_epsilon"),
        ({"optimizer": "adam", "adam_beta2": 1}, "adam_beta2"),
        ({"learning_rate": -0.1}, "learning_rate"),
        ({"learning_rate": math.nan}, "learning_rate"),
        ({"optimizer": "adamw_9bit"}, "Did you mean 'adamw_8bit'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(settings, cause):
    with pytest.raises(InputError, match=cause):
        OptimizerConfig(**settings)


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(InputError, match="frozen"):
        build_optimizer(nn.Linear(1, 1).requires_grad_(False), OptimizerConfig())


@pytest.mark.parametrize(
    ("optimizer", "module"),
    [("adamw_8bit", "bitsandbytes"), ("adafactor", "transformers.optimization")],
)
def test_a_missing_extra_gives_the_install_command(optimizer, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    model, config = nn.Linear(1, 1), OptimizerConfig(optimizer=optimizer)
    with pytest.raises(MissingExtraError, match=r'pip install "\.\[optim\]"'):
        build_optimizer(model, config)
    assert build_twin(model, config).lr == config.learning_rate


def test_bitsandbytes_cannot_reach_the_hubs_client_while_it_is_imported(monkeypatch, tmp_path):
    source = "try:\n    import kernels\nexcept ImportError:\n    kernels = None\n"
    (tmp_path / "bitsandbytes.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", client := object())
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # Puts the real one back afterwards.
    del sys.modules["bitsandbytes"]
    assert import_bitsandbytes("A test").kernels is None
    assert sys.modules["kernels"] is client


def test_simple_optimizer_has_groups_closures_and_schedulers():
    slow, fast, unused = (nn.Parameter(torch.ones(())) for _ in range(3))
    optimizer = SimpleOptimizer([{"params": [slow, unused]}, {"params": [fast], "lr": 0.5}], 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def closure():
        optimizer.zero_grad()
        loss = (slow**2 + fast**2) / 2
        loss.backward()
        return loss

    assert optimizer.step(closure) == 1
    scheduler.step()
    optimizer.step(closure)
    assert [w.item() for w in (slow, fast, unused)] == pytest.approx([0.9 * 0.95, 0.5 * 0.75, 1])


@pytest.mark.parametrize("group", [{"lr": -1}, {"lr": math.nan}, {"weight_decay": 0.1}])
def test_simple_optimizer_refuses_what_it_cannot_honour(group):
    with pytest.raises(ValueError, match=next(iter(group))):
        SimpleOptimizer([{"params": nn.Linear(1, 1).parameters(), **group}], 0.1)
