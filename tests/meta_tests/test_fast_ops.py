"""The replaced convolution, BatchNorm and pooling against the stock ones and finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import meta
from meta.ops import SmoothOps, dispatch


@pytest.fixture(autouse=True)
def _small_inputs_take_the_fast_paths(monkeypatch):
    monkeypatch.setattr(dispatch, "FEWEST_ELEMENTS", 0)


def train_norm(x, w=None, b=None):
    return F.batch_norm(x, None, None, w, b, training=True)


def eval_norm(x, w=None, b=None):
    statistics = torch.linspace(0.5, 2, x.shape[1], dtype=x.dtype)
    return F.batch_norm(x, statistics - 1, statistics, w, b)


def last(x):
    return x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


CASES = {
    "conv1d": (lambda *a: F.conv1d(*a, stride=2, padding=1), [(2, 3, 7), (4, 3, 3), (4,)]),
    "conv2d": (lambda *a: F.conv2d(*a, padding=1), [(2, 3, 5, 5), (4, 3, 3, 3), (4,)]),
    "conv3d": (F.conv3d, [(2, 2, 3, 4, 3), (3, 2, 2, 2, 2), (3,)]),
    "uneven stride": (lambda *a: F.conv2d(*a, stride=(2, 3)), [(2, 3, 6, 8), (4, 3, 3, 3)]),
    "grouped": (lambda *a: F.conv2d(*a, dilation=2, groups=2), [(2, 4, 6, 6), (6, 2, 2, 2), (6,)]),
    "same": (lambda *a: F.conv2d(*a, padding="same", dilation=2), [(1, 2, 5, 5), (3, 2, 3, 3)]),
    "valid": (lambda x, w: F.conv2d(x, weight=w, padding="valid"), [(1, 2, 5, 5), (3, 2, 3, 3)]),
    "unbatched": (F.conv2d, [(2, 5, 5), (3, 2, 3, 3), (3,)]),
    "linear": (F.linear, [(3, 4), (2, 4), (2,)]),
    "linear without bias": (F.linear, [(3, 4), (2, 4)]),
    "norm": (train_norm, [(3, 4, 3, 2), (4,), (4,)]),
    "norm of vectors": (train_norm, [(5, 4), (4,), (4,)]),
    "norm of sequences": (train_norm, [(2, 4, 3), (4,)]),
    "norm without affine": (train_norm, [(3, 4, 2, 2)]),
    "norm channels last": (lambda x, *a: train_norm(last(x), *a), [(3, 4, 3, 2), (4,), (4,)]),
    "norm of one image": (lambda x, *a: train_norm(last(x), *a), [(1, 4, 3, 2), (4,), (4,)]),
    "norm transposed": (lambda x, *a: train_norm(x.mT, *a), [(2, 3, 4), (4,), (4,)]),
    "eval norm": (eval_norm, [(3, 4, 3, 2), (4,), (4,)]),
    "eval norm without affine": (eval_norm, [(3, 4)]),
    "pool": (lambda x: F.max_pool2d(x, 2), [(2, 16, 5, 5)]),
    "pool overlapping": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 16, 6, 6)]),
    "pool channels last": (lambda x: F.max_pool2d(last(x), 3, 2, 1), [(2, 16, 6, 6)]),
    "pool then in place": (lambda x: F.max_pool2d(x, kernel_size=2).relu_(), [(2, 16, 4, 4)]),
}
cases = pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)


def draw(shapes, seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, generator=generator) for shape in shapes]


def replaced(function):
    def call(*args):
        with SmoothOps():
            return function(*args)

    return call


def derivative(function, point, order, create_graph=True):
    """The derivative of a scalar of `function`, along one fixed direction for each order."""
    point = [x.detach().requires_grad_() for x in point]
    output = function(*point)
    value = (output + draw([output.shape], 9, output.dtype)[0]).sin().sum()
    for level in range(1, order + 1):
        grads = torch.autograd.grad(value, point, create_graph=create_graph or level < order)
        directions = draw([x.shape for x in point], level, output.dtype)
        value = sum((g * d).sum() for g, d in zip(grads, directions, strict=True))
    return value.item()


@cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outputs_and_two_derivatives_equal_the_stock_ones(function, shapes, dtype):
    point = draw(shapes, 0, dtype)
    ours, stock = replaced(function)(*point), function(*point)
    torch.testing.assert_close(ours, stock)
    assert ours.is_contiguous() or not stock.is_contiguous()
    for order in (1, 2):
        assert derivative(replaced(function), point, order, False) == pytest.approx(
            derivative(function, point, order), rel=1e-3 if dtype == torch.float32 else 1e-9
        )


@cases
@pytest.mark.parametrize("vmapped", [False, True])
@pytest.mark.parametrize("order", [2, 3, 4])
def test_higher_derivatives_match_finite_differences(function, shapes, vmapped, order):
    function = replaced(function)
    if vmapped:
        function, shapes = torch.vmap(function), [(2, *shape) for shape in shapes]
    point, direction, step = draw(shapes, 0), draw(shapes, order), 1e-6
    ahead, behind = (
        derivative(function, [x + h * d for x, d in zip(point, direction, strict=True)], order - 1)
        for h in (step, -step)
    )
    expected = (ahead - behind) / (2 * step)
    assert derivative(function, point, order, False) == pytest.approx(expected, rel=1e-5)


@cases
def test_vmap_equals_a_loop_whichever_arguments_are_mapped(function, shapes):
    shared = draw(shapes, 0)
    stacks = draw([(*shape, 3) for shape in shapes], 1)
    for first, count in [(0, 1), (0, 2), (0, 3), (len(shapes) - 1, 1)]:
        dims = tuple(-1 if first <= i < first + count else None for i in range(len(shapes)))
        args = [x if dim is None else s for x, s, dim in zip(shared, stacks, dims, strict=True)]
        expected = [
            function(*(x if dim is None else x[..., i] for x, dim in zip(args, dims, strict=True)))
            for i in range(3)
        ]
        actual = torch.vmap(replaced(function), dims)(*args)
        torch.testing.assert_close(actual, torch.stack(expected))


@cases
def test_other_transforms_agree_with_the_stock_functions(function, shapes):
    point, tangents = draw(shapes, 0), draw(shapes, 1)

    def transformed(f):
        def scalar(*args):
            return f(*args).sin().sum()

        stacks = [torch.stack(pair) for pair in zip(point, tangents, strict=True)]
        with forward_ad.dual_level():
            dual = f(*map(forward_ad.make_dual, point, tangents))
            tangent = forward_ad.unpack_dual(dual).tangent
        x = point[0].clone().requires_grad_()
        (grad,) = torch.autograd.grad(scalar(x, *point[1:]), x, create_graph=True)
        return (
            tangent,
            torch.vmap(torch.func.grad(scalar))(*stacks),
            torch.func.grad(lambda *args: torch.vmap(scalar)(*args).sum())(*stacks),
            torch.vmap(lambda v: torch.autograd.grad(grad, x, v, retain_graph=True))(stacks[0]),
            torch.autograd.grad(grad, x, stacks[0], is_grads_batched=True),
        )

    # Before torch 2.14 the stock pooling raises here, unless its input has the standard layout.
    is_last = function is CASES["pool channels last"][0]
    stock = (lambda x: F.max_pool2d(x, 3, 2, 1)) if is_last else function
    torch.testing.assert_close(transformed(replaced(function)), transformed(stock))


@pytest.mark.parametrize("by", range(3))
@pytest.mark.parametrize("then_by", range(3))
@pytest.mark.parametrize("case", ["conv2d", "norm", "eval norm"])
def test_terms_are_skipped_only_when_unused(case, by, then_by):
    function, shapes = CASES[case]

    def mixed(f):
        point = [x.requires_grad_() for x in draw(shapes, 0)]
        (grad,) = torch.autograd.grad(f(*point).sin().sum(), point[by], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), point[then_by])

    torch.testing.assert_close(mixed(replaced(function)), mixed(function))


@pytest.mark.parametrize("vmapped", [False, True])
def test_running_statistics_move_as_the_stock_ones(vmapped):
    def moved(x, mean, var):
        F.batch_norm(x, mean, var, training=True, momentum=0.3)
        return mean, var

    point = draw([(4, 3, 5), (3,), (3,)], 0)
    expected = moved(*(x.clone() for x in point))
    if vmapped:
        actual = [x[0] for x in torch.vmap(replaced(moved))(*(x[None] for x in point))]
    else:
        actual = replaced(moved)(*point)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("training", [False, True])
def test_autocast_gives_the_stock_types_and_values(training):
    model = nn.Sequential(nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16), nn.MaxPool2d(2)).train(training)
    (x,) = draw([(4, 2, 6, 6)], 0, torch.float32)
    with torch.autocast("cpu"):
        actual = meta.functional_forward(model, dict(model.named_parameters()), x)
        torch.testing.assert_close(actual, model(x), atol=0.02, rtol=0.02)


def test_bad_norm_input_is_refused():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        replaced(train_norm)(torch.ones(1, 3))
    for function in (train_norm, eval_norm):
        with pytest.raises((ValueError, RuntimeError), match="3"):
            replaced(function)(torch.ones(4, 3), torch.ones(1))


def test_norm_with_a_bias_and_no_weight_has_a_second_derivative():
    point = draw([(3, 4, 2, 2), (4,)], 0)
    actual = derivative(replaced(lambda x, b: train_norm(x, None, b)), point, 2, False)
    expected = derivative(lambda x, b: train_norm(x) + b[:, None, None], point, 2)
    assert actual == pytest.approx(expected)
