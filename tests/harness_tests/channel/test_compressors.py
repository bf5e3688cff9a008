"""Each compressor against an independent reference."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import resnet18

import harness
from harness import InputError, PayloadError, build_compressor
from harness.channel.compressors.gaps import check_gaps, to_gaps, to_positions
from harness.channel.payload import to_bytes


def through(tensor, name, generator=None, **options):
    compressor = build_compressor(name, **options)
    return compressor.decompress(compressor.compress({"w": tensor}, generator))["w"]


def test_topk_is_global_unless_asked_to_be_per_tensor():
    state = {"large": 100 * torch.randn(10, 30), "small": torch.randn(100)}
    for groups, options in [([list(state)], {}), ([["large"], ["small"]], {"per_tensor": True})]:
        compressor = build_compressor("topk", ratio=0.1, **options)
        back = compressor.decompress(compressor.compress(state))
        for names in groups:
            flat, found = (torch.cat([d[n].flatten() for n in names]) for d in (state, back))
            kept = flat.abs().topk(len(flat) // 10).indices
            assert torch.equal(found, torch.zeros_like(flat).index_copy(0, kept, flat[kept]))


@pytest.mark.parametrize("period", [1, 61, 64])
def test_topk_agrees_with_a_stable_sort_whatever_the_pattern(period):
    values = torch.randn(10_000).round(decimals=1)
    values[::period] *= 100
    kept = values.abs().argsort(descending=True, stable=True)[:500]
    expected = torch.zeros_like(values).index_copy(0, kept, values[kept])
    assert torch.equal(through(values, "topk", ratio=0.05), expected)


def test_the_stand_in_of_quantize_stays_finite_on_a_vanishing_grid():
    compressor, guess = build_compressor("quantize"), {"w": torch.tensor([5.0, -2.0])}
    for width in (0.0, 1e-38):
        stand_in = compressor.stand_in(compressor.compress({"w": torch.tensor([0.0, width])}))
        torch.testing.assert_close(stand_in(guess), guess)


@pytest.mark.parametrize("name", ["topk", "randk"])
@pytest.mark.parametrize("ratio", ["7/100", "55/100", "1/6", "1/3", "1/1000000000", "1"])
def test_k_is_the_exact_ceiling_even_among_ties(name, ratio):
    for size in (1, 100, 300, 301):
        kept = through(torch.ones(size), name, ratio=float(Fraction(ratio))).count_nonzero()
        assert kept == math.ceil(Fraction(ratio) * size)


def test_top_1_with_error_feedback_sends_what_it_held_back():
    channel = harness.Channel(compressor={"name": "topk", "ratio": 0.5}, error_feedback=True)
    update, residual = {"w": torch.tensor([1.0, 0.6])}, None
    for expected in ([1.0, 0.0], [0.0, 1.2]):
        data, residual = channel.send(update, origin="start", seed=0, residual=residual)
        received = channel.receive(data, origin="start", like=update)
        assert received["w"].tolist() == pytest.approx(expected)


@given(st.lists(st.sampled_from([0, 1, 253, 254, 255, 256, 510, 65534, 65535, 200_000])))
def test_gaps_give_their_positions_back(skips):
    positions = np.cumsum(np.array(skips, np.int64) + 1) - 1
    gaps = to_gaps(positions)
    check_gaps(gaps, len(skips), sum(skips) + len(skips))
    assert to_positions(gaps).tolist() == positions.tolist()


def test_an_index_out_of_range_and_a_count_off_the_ratio_are_refused():
    compressor = build_compressor("topk", ratio=0.5)
    payload = compressor.compress({"w": torch.tensor([0.0, 1.0, 0.0, 2.0])})
    assert payload["w:gaps"].tolist() == [1, 1]
    with pytest.raises(PayloadError, match=r"'w'.*out of range"):
        compressor.decompress(payload | {"w:gaps": torch.tensor([1, 2], dtype=torch.uint8)})
    fewer = {key: payload[key][:1] for key in ("w:gaps", "w:values")}
    with pytest.raises(PayloadError, match="its ratio gives 2"):
        compressor.decompress(payload | fewer)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("randk", {"ratio": 0.4, "unbiased": True}),
        ("quantize", {"bits": 1, "stochastic": True}),
        ("quantize", {"bits": 2, "stochastic": True}),
    ],
)
def test_unbiased_compressors_have_the_update_as_their_mean(name, options):
    values = torch.tensor([-1.0, -0.8, 0.1, 0.5, 1.0])
    back = through(values.repeat(20_000), name, torch.Generator().manual_seed(0), **options)
    torch.testing.assert_close(back.view(-1, 5).mean(0), values, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("randk", {"ratio": 0.25, "unbiased": True}),
        ("quantize", {"bits": 1}),
        ("quantize", {"bits": 1, "stochastic": True}),
    ],
)
def test_feedback_is_refused_where_it_diverges(name, options):
    update, residual = torch.randn(512), torch.zeros(512)
    generator = torch.Generator().manual_seed(0)
    for _ in range(30):
        residual = update + residual - through(update + residual, name, generator, **options)
    assert residual.norm() > 20 * update.norm()
    with pytest.raises(InputError, match=f"error_feedback.*{name}.*diverges"):
        build_compressor(name, **options).check_error_feedback()


@pytest.mark.parametrize("bits", range(1, 9))
def test_quantize_packs_the_nearest_levels_end_to_end(bits):
    values = torch.randn(101, dtype=torch.float64)
    levels = torch.linspace(values.min(), values.max(), 2**bits, dtype=torch.float64)
    nearest = (values[:, None] - levels).abs().argmin(1)
    compressor = build_compressor("quantize", bits=bits)
    payload = compressor.compress({"w": values})
    number = sum(code << (bits * at) for at, code in enumerate(nearest.tolist()))
    assert bytes(payload["w:codes"].tolist()) == number.to_bytes(-(-101 * bits // 8), "little")
    torch.testing.assert_close(compressor.decompress(payload)["w"], levels[nearest])


def test_an_outlier_coarsens_only_its_own_bucket():
    values = torch.rand(1000)
    values[0] = 1e6
    assert (through(values, "quantize", bits=4) - values)[512:].abs().max() <= 1 / 30


@pytest.mark.parametrize("name", ["quantize", "sign", "topk"])
def test_the_largest_floats_do_not_overflow(name):
    values = torch.finfo(torch.float32).max * torch.tensor([1.0, 1.0, -1.0])
    assert through(values, name)[0] == values[0]


def test_sign_sends_the_mean_magnitude():
    assert through(torch.tensor([3.0, -1.0, 0.0, -4.0]), "sign").tolist() == [2, -2, 2, -2]


def test_cast_rounds_as_numpy_does_and_refuses_to_overflow():
    values = torch.randn(50)
    assert through(values, "cast").tolist() == values.numpy().astype(np.float16).tolist()
    assert through(torch.tensor(2.0**20), "cast", dtype=torch.bfloat16) == 2**20
    with pytest.raises(PayloadError, match=r"'w' overflows torch\.float16"):
        through(torch.tensor(2.0**20), "cast", dtype="Float16")


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_lowrank_comes_near_the_truncated_svd(scale):
    left, _, right = torch.linalg.svd(torch.randn(30, 40), full_matrices=False)
    spectrum = 0.7 ** torch.arange(30)
    matrix = left * spectrum @ right
    back = through(scale * matrix, "lowrank", torch.Generator().manual_seed(0), rank=3) / scale
    assert torch.linalg.matrix_rank(back) == 3
    assert (back - matrix).norm() < 1.1 * spectrum[3:].norm()


def test_resnet18_shrinks_as_promised():
    state = {
        name: 0.01 * torch.randn(tensor.shape) if tensor.is_floating_point() else torch.tensor(1)
        for name, tensor in resnet18_shapes().items()
    }
    dense = sum(tensor.nbytes for tensor in state.values())
    for name, options, least in [
        ("topk", {}, 60),
        ("quantize", {"bits": 4}, 7.5),
        ("sign", {}, 30),
    ]:
        assert dense / len(to_bytes(build_compressor(name, **options).compress(state))) >= least


def resnet18_shapes():
    with torch.device("meta"):
        return resnet18().state_dict()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("topk", {"ratio": 0}),
        ("topk", {"ratio": math.nan}),
        ("topk", {"unbiased": True}),
        ("quantize", {"bits": 9}),
        ("cast", {"dtype": "int8"}),
        ("lowrank", {"rank": 0}),
    ],
)
def test_a_bad_setting_is_refused_by_name(name, options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_compressor(name, **options)


def test_a_sparse_gradient_is_compressed_as_its_dense_form():
    dense = torch.tensor([0.0, 3.0, 0.0, -1.0])
    assert torch.equal(through(dense.to_sparse(), "topk", ratio=0.5), dense)


@pytest.fixture
def decoded_shapes(monkeypatch):
    """Registers a user's compressor for one test, and lists what it decodes."""
    monkeypatch.setattr(harness.COMPRESSORS, "_registered", dict(harness.COMPRESSORS._classes))
    shapes = []

    @harness.COMPRESSORS.register("head")
    class Head(harness.Compressor):
        count: int = 1
        compression_param_names = ("first",)

        def encode(self, tensor, generator):
            return {"first": tensor.flatten()[: self.count]}

        def decode(self, parts, shape):
            shapes.append(tuple(shape))
            flat = torch.zeros(shape.numel())
            flat[: self.count] = parts["first"]
            return flat.view(shape)

    return shapes


def test_a_users_compressor_is_one_decorator(decoded_shapes):
    channel = harness.Channel(compressor={"name": "Head", "count": 2}, error_feedback=True)
    update = {"w": torch.tensor([1.0, 2.0, 3.0])}
    data, residual = channel.send(update, origin="start", seed=0)
    assert channel.receive(data, origin="start", like=update)["w"].tolist() == [1, 2, 0]
    assert residual["w"].tolist() == [0, 0, 3]
    payload = channel.compressor.compress(update)
    with pytest.raises(PayloadError, match="'w' cannot be decoded"):
        channel.compressor.decompress(payload | {"w:first": torch.ones(5)})


def test_lazy_decompression_rebuilds_one_tensor_at_a_time(decoded_shapes, tmp_path):
    compressor, state = build_compressor("head"), {"a": torch.ones(2), "b": torch.ones(3)}
    harness.save_payload(compressor.compress(state), tmp_path / "payload")
    tensors = compressor.decompress_lazily(tmp_path / "payload", like=state)
    assert decoded_shapes == []
    assert next(tensors)[0] == "a"
    assert decoded_shapes == [(2,)]
