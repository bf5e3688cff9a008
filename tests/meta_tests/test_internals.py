"""Without a private part of torch, or with a changed one, `meta` is right or says why it stops.

Each test imports `meta` afresh while one name is gone or altered. Torch has it back afterwards,
since torch's own code needs it too.
"""

import contextlib
import functools
import importlib
import pkgutil
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from meta_tests.zoo import Custom
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from meta.internals import lookup

# What has no public path, and so must raise when the name is gone.
NEEDED_BY = {
    "torch._C._autograd._top_saved_tensors_default_hooks": {"checkpoint"},
    "torch._C._functorch.is_batchedtensor": {"buffers under vmap"},
    "torch._C._functorch.maybe_current_level": {"buffers under vmap"},
    "torch._C._functorch.maybe_get_level": {"buffers under vmap"},
    "torch._weight_norm": {"weight norm"},
    "torch.nn.utils.parametrizations._SpectralNorm": {"spectral norm"},
}


@contextlib.contextmanager
def fresh_meta(path=None, change=None):
    """`meta`, imported by a torch in which `path` is missing, or is `change(original)`."""

    def is_ours(name):
        return name.partition(".")[0] == "meta"

    def altered_lookup(function):
        def call(*args):
            found = function(*args)
            if original is None or found is not original:
                return found
            if change is None:
                raise AttributeError(path)
            return change(original)

        return call

    original = path and lookup.find(path)
    saved = {name: sys.modules.pop(name) for name in list(sys.modules) if is_ours(name)}
    try:
        # Attributes of C types cannot be deleted, so they are hidden where `find` looks.
        spec = importlib.util.find_spec("meta")
        package = sys.modules["meta"] = importlib.util.module_from_spec(spec)
        spec = importlib.util.spec_from_file_location(lookup.__name__, lookup.__file__)
        finder = sys.modules[lookup.__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(finder)
        finder.getattr = altered_lookup(getattr)
        finder.pkgutil = type("Hiding", (), {"resolve_name": altered_lookup(pkgutil.resolve_name)})
        package.__spec__.loader.exec_module(package)
        assert path is None or original is None or finder.find(path) is not original
        sys.modules["meta.ops.dispatch"].FEWEST_ELEMENTS = 0
        yield package
    finally:
        for name in [name for name in sys.modules if is_ours(name)]:
            del sys.modules[name]
        sys.modules.update(saved)


with fresh_meta():  # A fresh one, since the other packages look up names of their own.
    SOUGHT = sorted(sys.modules[lookup.__name__].SOUGHT)


def conv_net():
    layers = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 2)), (4, 2, 3, 3)


def dense(wrap=lambda layer: layer):
    return nn.Sequential(wrap(nn.Linear(3, 3)), nn.Tanh(), nn.Linear(3, 2)), (4, 3)


def checkpointed():
    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=False)

    return Custom(forward, net=nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))), (4, 3)


MODELS = {
    "conv": conv_net,
    "dense": dense,
    "attention": lambda: (nn.TransformerEncoderLayer(4, 2, 4, 0.0, F.gelu), (3, 2, 4)),
    "weight norm": lambda: dense(parametrizations.weight_norm),
    "spectral norm": lambda: dense(lambda layer: parametrizations.spectral_norm(layer).eval()),
    "checkpoint": checkpointed,
}


def loss_fn(outputs, _):
    return outputs.sin().mean()


@functools.cache
def problem(name):
    """A model, two tasks, a direction, and the slope of MAML's loss along it, by stock torch.

    The slope is a central difference, so it leans on none of torch's second derivatives.
    """
    torch.manual_seed(0)
    model, shape = MODELS[name]()
    model.double()
    support, query = torch.randn(2, 2, *shape, dtype=torch.float64)
    direction = {key: torch.randn_like(p) for key, p in model.named_parameters()}

    def loss_at(step):
        total = 0.0
        for first, second in zip(support, query, strict=True):
            twin = MODELS[name]()[0].double()
            twin.load_state_dict(model.state_dict())
            for key, p in twin.named_parameters():
                p.data += step * direction[key]
            loss_fn(twin(first), None).backward()
            for p in twin.parameters():
                p.data -= 0.5 * p.grad
            total += loss_fn(twin(second), None).item() / 2
        return total

    return model, support, query, direction, (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6


def meta_gradient_is_right(name, meta):
    model, support, query, direction, expected = problem(name)

    def slope():
        found = sum((p.grad * direction[key]).sum() for key, p in model.named_parameters())
        model.zero_grad()
        return found.item()

    model.zero_grad()
    rule = meta.LossGradient(model, loss_fn)
    for first, second in zip(support, query, strict=True):
        params = dict(model.named_parameters())
        grads = rule(params, (first, None))
        adapted = {key: p - 0.5 * grads[key] for key, p in params.items()}
        (loss_fn(meta.functional_forward(model, adapted, second), None) / 2).backward()
    assert slope() == pytest.approx(expected, rel=1e-6)
    if name in ("conv", "dense"):
        learner = meta.MAML(
            model, loss_fn, lr=0.5, steps=1, batch_norm="transductive", chunk_size=2
        )
        learner.backward((support, torch.zeros(2, 4)), (query, torch.zeros(2, 4)))
        assert learner.vectorized
        assert slope() == pytest.approx(expected, rel=1e-6)


def buffers_follow_each_task(meta):
    x, norm = torch.randn(2, 5, 3), nn.BatchNorm1d(3)
    buffers = {"running_mean": torch.zeros(2, 3)}
    torch.vmap(lambda b, x: meta.functional_forward(norm, {}, x, buffers=b))(buffers, x)
    assert_close(buffers["running_mean"], 0.1 * x.mean(1))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


@contextlib.contextmanager
def refused(reason):
    with pytest.raises(RuntimeError) as caught:
        yield
    if reason not in str(caught.value):
        raise caught.value


def call(meta, forward, x):
    return meta.functional_forward(Custom(forward, layer=nn.Linear(2, 2)), {}, x)


def guards_hold(meta):
    x = torch.ones(2, requires_grad=True)
    with refused("writes to the parameter"), torch.no_grad():
        call(meta, lambda self, x: self.layer.weight[0].detach()[:1].zero_(), x)
    with refused("use_reentrant=False"):
        call(meta, lambda self, x: checkpoint(self.layer, x, use_reentrant=True), x)
    with refused("outside that block"), parametrize.cached():
        meta.functional_forward(dense(parametrizations.orthogonal)[0], {}, torch.ones(3))


def custom_functions_are_checked(meta):
    def loss(x):
        return call(meta, lambda self, x: Square.apply(x).sum(), x)

    x = torch.ones(2, requires_grad=True)
    with refused("once_differentiable"):
        torch.autograd.grad(loss(x), x, create_graph=True)
    with refused("once_differentiable"):
        torch.func.grad(loss)(x)


CHECKS = {name: functools.partial(meta_gradient_is_right, name) for name in MODELS} | {
    "buffers under vmap": buffers_follow_each_task,
    "guards": guards_hold,
    "custom functions": custom_functions_are_checked,
}


def refusals(meta):
    """The checks that end in the error for a missing part of torch. The others must pass."""
    found = set()
    for name, check in CHECKS.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                check(meta)
        except RuntimeError as error:
            if f"torch {torch.__version__} lacks or has changed" not in str(error):
                raise
            found.add(name)
    return found


def test_the_installed_torch_passes_every_trial():
    with fresh_meta() as meta:
        assert not refusals(meta)
        trials = {
            name: trial(torch.device("cpu")) if name.startswith("has_") else trial()
            for part in ("autograd", "kernels", "pytree", "tensors", "transforms")
            for name, trial in vars(getattr(meta.internals, part)).items()
            if hasattr(trial, "cache_info") and name != "batches_channels_last_pooling"
        }
    assert len(trials) >= 15
    assert all(trials.values()), f"This torch gets slower paths: {trials}"


@pytest.mark.parametrize("path", SOUGHT)
def test_without_each_name_gradients_are_right_or_the_error_is_clear(path):
    with fresh_meta(path) as meta:
        assert refusals(meta) == NEEDED_BY.get(path, set())


def always(value):
    return lambda original: lambda *args, **kwargs: value


def doubled(original):
    return lambda *args, **kwargs: [x if x is None else 2 * x for x in original(*args, **kwargs)]


def saving_the_variance(original):
    def kernel(*args):
        output, mean, invstd = original(*args)
        return output, mean, invstd**-2

    return kernel


CHANGES = {
    "torch._C._are_functorch_transforms_active": always(False),
    "torch._C._autograd._top_saved_tensors_default_hooks": always(None),
    "torch._C._functorch._add_batch_dim": lambda add: lambda x, dim, level: add(x, 0, level),
    "torch._C._functorch._remove_batch_dim": lambda remove: lambda *args: remove(*args).flip(0),
    "torch._C._functorch.get_interpreter_stack": always(None),
    "torch._C._functorch.maybe_get_level": always(1),
    "torch._C._is_fwd_grad_enabled": always(True),
    "torch._C._will_engine_execute_node": always(False),
    "torch._scaled_dot_product_attention_math": doubled,
    "torch.native_batch_norm": saving_the_variance,
    "torch.ops.aten.convolution_backward.default": doubled,
    "torch.ops.aten.native_batch_norm_backward.default": doubled,
    "torch.utils._pytree.tree_flatten": lambda flatten: lambda tree: flatten(tree)[::-1],
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_name_that_now_means_something_else_counts_as_missing(path):
    with fresh_meta(path, CHANGES[path]) as meta:
        assert refusals(meta) == NEEDED_BY.get(path, set())


@pytest.mark.parametrize(
    ("part", "name", "stopped"),
    [
        ("internals.autograd", "FUNCTION_OF_NODE", {"custom functions"}),
        ("internals.autograd", "RECORD_IN_HOOK", {"checkpoint"}),
        ("internals.autograd", "RERUN_IN_RECORD", {"checkpoint"}),
        ("forward.special_modules", "SPECTRAL_VECTORS", {"spectral norm"}),
        ("internals.modules", "PARAMETERS", set(CHECKS)),
        ("internals.modules", "BUFFERS", set(CHECKS)),
        ("internals.modules", "CHILDREN", set(CHECKS)),
    ],
)
def test_an_attribute_that_torchs_objects_no_longer_have(part, name, stopped):
    with fresh_meta() as meta:
        setattr(sys.modules[f"meta.{part}"], name, "")
        assert refusals(meta) == stopped


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("COMPILED_CALL", None),
        ("COMPILED_WRAPPER_MARK", None),
        ("UNCOMPILED_MODULE", "lacks or has changed"),
    ],
)
def test_a_compiled_module_never_answers_with_its_own_weights(name, reason):
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    layer.compile(backend="eager")
    model = torch.compile(layer, backend="eager")
    params = {key: torch.eye(2) for key, _ in model.named_parameters()}
    with fresh_meta() as meta:
        setattr(sys.modules["meta.forward.special_modules"], name, "")
        with pytest.raises(RuntimeError, match=reason) if reason else contextlib.nullcontext():
            assert_close(meta.functional_forward(model, params, x), x)


def test_the_fallback_for_nested_containers_agrees_with_torch():
    from torch.utils import _pytree as stock

    pair = torch.nn.modules.module._IncompatibleKeys([1], (2, None))
    tree = {"b": pair, "a": [3, {}]}
    with fresh_meta("torch.utils._pytree.tree_map") as meta:
        ours = meta.internals.pytree
        assert ours.tree_leaves(tree) == stock.tree_leaves(tree)
        assert ours.tree_map_only(int, str, tree) == stock.tree_map_only(int, str, tree)
        with pytest.raises(ValueError, match="differ"):
            ours.tree_map(max, [1], [1, 2])


def test_a_node_that_hides_its_leaf_lets_no_stale_tensor_or_unlearned_setting_pass():
    model = Custom(lambda self, x: x @ self.stored, layer=nn.Linear(2, 2))
    model.stored = 2 * model.layer.weight
    raw, x = torch.zeros((), requires_grad=True), torch.ones(1, 3, 2)
    with fresh_meta() as meta:
        sys.modules["meta.internals.autograd"].LEAF_OF_NODE = ""
        with refused("lacks or has changed"):
            meta.functional_forward(model, {"layer.weight": torch.eye(2)}, x)
        inner = functools.partial(meta.optim.SGD, momentum=raw.sigmoid())
        with refused("lacks or has changed"):
            meta.MAML(model.layer, F.mse_loss, lr=0.1, steps=2, inner=inner).backward(
                (x, x), (x, x)
            )
