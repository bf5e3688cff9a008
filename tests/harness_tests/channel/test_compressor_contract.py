"""What every compressor must do, a user's own included."""

import math

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import harness
from harness import PayloadError, build_compressor
from harness.channel.payload import to_bytes

SETTINGS = [
    ("dense", {}),
    ("cast", {}),
    ("cast", {"dtype": "bf16"}),
    ("topk", {"ratio": 0.25}),
    ("topk", {"ratio": 0.25, "per_tensor": True}),
    ("randk", {"ratio": 0.25}),
    ("randk", {"ratio": 0.75, "unbiased": True}),
    ("randk", {"ratio": 0.75, "unbiased": True, "per_tensor": True}),
    ("quantize", {"bits": 2, "bucket_size": None}),
    ("quantize", {"bits": 2, "stochastic": True}),
    ("quantize", {"bits": 5, "bucket_size": 7}),
    ("sign", {}),
    ("lowrank", {"rank": 2}),
]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(scope="module", params=SETTINGS, ids=lambda p: "-".join([p[0], *map(str, p[1])]))
def compressor(request):
    return build_compressor(request.param[0], **request.param[1])


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def update():
    return {"weight": torch.randn(12, 3, 2, 2), "bias": torch.randn(12)}


def layout(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def test_every_built_in_compressor_is_held_to_this_contract():
    built_in = {n for n in harness.COMPRESSORS if "harness." in harness.COMPRESSORS[n].__module__}
    assert built_in == {name for name, _ in SETTINGS}


@settings(max_examples=12)
@given(
    specs=st.lists(
        st.tuples(
            st.lists(st.integers(0, 9), max_size=3),
            st.sampled_from([*FLOATS, torch.int64, torch.bool]),
            st.sampled_from([0.0, 1e-30, 1.0, 100.0]),
        ),
        max_size=4,
    )
)
def test_any_state_comes_back_with_its_shapes_and_dtypes(compressor, specs):
    state = {
        f"t{at}": (scale * torch.randn(shape, generator=seeded(at))).to(dtype)
        for at, (shape, dtype, scale) in enumerate(specs)
    }
    payload = compressor.compress(state, seeded())
    back = compressor.decompress(to_bytes(payload), like=state)
    assert layout(back) == layout(state)
    torch.testing.assert_close(back, compressor.decompress(payload), rtol=0, atol=0)
    for name, tensor in state.items():
        assert back[name].isfinite().all()
        if not tensor.is_floating_point():
            assert torch.equal(back[name], tensor)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeros_scalars_empties_and_counters_come_back_exactly(compressor, dtype):
    scalar = {"scalar": torch.tensor(-1.5, dtype=dtype), "count": torch.tensor(2**60 + 1)}
    zeros = {"zeros": torch.zeros(20, 20, dtype=dtype), "empty": torch.zeros(3, 0, dtype=dtype)}
    for state in (scalar, zeros):
        back = compressor.decompress(to_bytes(compressor.compress(state)))
        torch.testing.assert_close(back, state, rtol=0, atol=0)


def test_the_payload_is_unchanged_by_another_step_or_by_edits_to_its_result(compressor):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half()
    payload = compressor.compress(model.state_dict(keep_vars=True))
    before = to_bytes(payload)
    model(torch.randn(4, 8).half()).exp().sum().backward()
    harness.SimpleOptimizer(model.parameters(), 0.1).step()
    for tensor in compressor.decompress(payload).values():
        tensor.add_(1)
    assert to_bytes(payload) == before
    assert not any(tensor.requires_grad for tensor in payload.values())


def test_the_bytes_follow_from_the_values_and_the_generator_alone(compressor):
    state, seed = {"w": torch.randn(9, 30).T}, 0x1234_5678_9ABC
    kept, global_state = state["w"].clone(), torch.get_rng_state()
    data = to_bytes(compressor.compress(state, seeded(seed)))
    assert data == to_bytes(compressor.compress({"w": kept.contiguous()}, seeded(seed)))
    assert str(seed).encode() not in data
    assert seed.to_bytes(6, "little") not in data
    compressor.compress(state)
    assert torch.equal(torch.get_rng_state(), global_state)
    assert torch.equal(state["w"], kept)


def test_it_names_the_tensors_that_it_adds(compressor):
    payload = compressor.compress({"w": torch.randn(20, 20)})
    parts = {key.removeprefix("w:") for key in payload} - {"w", "like", ":compressor"}
    assert parts == set(compressor.compression_param_names)


def test_a_saved_payload_is_safetensors_and_opens_onto_a_device(compressor, tmp_path):
    payload, path = compressor.compress(update()), tmp_path / "an update é.safetensors"
    harness.save_payload(payload, path)
    expected = compressor.decompress(payload)
    for source in (path, str(path), safetensors.torch.load_file(path)):
        torch.testing.assert_close(compressor.decompress(source, device="cpu"), expected)
    torch.testing.assert_close(dict(compressor.decompress_lazily(path)), expected)
    with pytest.raises(harness.InputError, match="device"):
        compressor.decompress(path, device="abacus")


def modules():
    names = "fc1.weight", "fc1.inner.weight", "fc10.weight", "head.weight"
    return {name: torch.randn(9, 8) for name in names} | {"fc1.count": torch.tensor(3)}


def test_a_state_dict_is_rebuilt_pair_by_pair(compressor):
    payload = compressor.compress(modules())
    pairs = compressor.decompress_from_state_dict(payload)
    found = dict([next(pairs), *pairs])
    torch.testing.assert_close(found, compressor.decompress(payload), rtol=0, atol=0)
    with pytest.raises(PayloadError, match="Use decompress"):
        compressor.decompress_from_state_dict(to_bytes(payload))


def test_one_module_is_rebuilt_from_the_whole_payload_or_from_its_own_entries(compressor):
    payload = compressor.compress(modules())
    whole, before = compressor.decompress(payload), to_bytes(payload)
    expected = {name: whole[name] for name in ("fc1.weight", "fc1.inner.weight", "fc1.count")}
    own = {key: value for key, value in payload.items() if key.startswith("fc1.")}
    signed = own | {key: value for key, value in payload.items() if key == ":compressor"}
    for prefix, held in [("fc1", payload), ("fc1.", payload), ("fc1", own), ("fc1", signed)]:
        found = compressor.decompress_module_from_state_dict(prefix, held)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        found["fc1.weight"].add_(1)
    assert to_bytes(payload) == before
    torch.testing.assert_close(compressor.decompress_module_from_state_dict("", payload), whole)


def test_a_module_that_is_absent_damaged_or_another_compressors_is_refused(compressor):
    payload = compressor.compress(modules())
    with pytest.raises(PayloadError, match="no tensor of the module 'fc'"):
        compressor.decompress_module_from_state_dict("fc", payload)
    other = build_compressor("topk", ratio=0.9)
    with pytest.raises(PayloadError, match="made by the compressor"):
        other.decompress_module_from_state_dict("fc1", payload)
    for part in compressor.compression_param_names:
        damaged = payload | {f"head.weight:{part}": torch.zeros(1000, 3)}
        with pytest.raises(PayloadError, match=r"head\.weight"):
            compressor.decompress_module_from_state_dict("head", damaged)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_nan_reaches_neither_the_server_nor_a_residual(compressor, poison):
    state = update()
    state["weight"][5, 0, 0, 0] = poison
    channel = harness.Channel(compressor=compressor, error_feedback=True)
    with pytest.raises(PayloadError, match="'weight' holds NaN or infinity"):
        channel.send(state, origin="start", seed=0)


def test_with_feedback_the_mean_message_tends_to_the_update(compressor):
    channel = harness.Channel(compressor=compressor, error_feedback=True)
    state, residual, rounds = {"w": torch.randn(8, 8)}, None, 100
    total = torch.zeros(8, 8)
    for seed in range(rounds):
        data, residual = channel.send(state, origin="start", seed=seed, residual=residual)
        total += channel.receive(data, origin="start", like=state)["w"]
    alone = compressor.decompress(compressor.compress(state, seeded()))["w"]
    assert (total / rounds - state["w"]).norm() < 0.25 * (alone - state["w"]).norm() + 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_the_stand_in_takes_the_true_update_to_the_received_one(compressor, dtype):
    state = {name: tensor.to(dtype).requires_grad_() for name, tensor in update().items()}
    payload = compressor.compress(state, seeded())
    stand_in, received = compressor.stand_in(payload), compressor.decompress(payload)
    torch.testing.assert_close(stand_in(state), received)

    def distance(guess):
        return sum((t - received[name]).square().sum() for name, t in stand_in(guess).items())

    guess = {name: tensor.to(dtype).requires_grad_() for name, tensor in update().items()}
    slopes = torch.autograd.grad(distance(guess), list(guess.values()))
    nearer = {name: t - 0.25 * s for (name, t), s in zip(guess.items(), slopes, strict=True)}
    assert distance(nearer) < 0.8 * distance(guess)


def test_another_compressors_payload_is_refused(compressor):
    for name, options in SETTINGS:
        other = build_compressor(name, **options)
        if other != compressor:
            with pytest.raises(PayloadError, match=f"made by the compressor .*{name}"):
                compressor.decompress(other.compress(update()))


def test_another_models_payload_is_refused(compressor):
    state = update()
    payload = compressor.compress(state)
    for like, cause in [
        (state | {"bias": torch.zeros(13)}, r"'bias' the shape \(12,\)"),
        (state | {"bias": torch.zeros(12).double()}, "'bias' the dtype"),
        (state | {"more": torch.zeros(1)}, "lacks the model's tensor 'more'"),
        ({"bias": state["bias"]}, "unknown tensor 'weight'"),
    ]:
        with pytest.raises(PayloadError, match=cause):
            compressor.decompress(payload, like=like)


def test_a_wrong_part_is_refused_before_anything_is_decoded(compressor, monkeypatch):
    state = update()
    payload = compressor.compress(state)
    monkeypatch.setattr(type(compressor), "decode", lambda *_: pytest.fail("decoded"))
    for key, part in payload.items():
        wrong = [part.to(torch.int32), part[None], "text"]
        if part.numel():
            wrong += [part.flatten()[1:], part.flatten().repeat(2)]
        if part.numel() and part.is_floating_point():
            wrong.append(part * math.nan)
        damaged = [payload | {key: value} for value in wrong]
        damaged.append({name: t for name, t in payload.items() if name != key})
        for candidate in damaged:
            if key == ":compressor" and candidate.get(key) is wrong[1]:
                continue  # The same bytes.
            with pytest.raises(PayloadError):
                compressor.decompress(candidate, like=state)


@settings(max_examples=25)
@given(draw=st.data())
def test_fuzzed_bytes_with_no_checksum_are_read_or_refused(compressor, draw):
    state = {"w": torch.randn(6, 6, generator=seeded()), "n": torch.tensor(3)}
    data = bytearray(safetensors.torch.save(compressor.compress(state, seeded())))
    byte = st.one_of(st.sampled_from(list(b"0123456789")), st.integers(0, 255))
    for at, value in draw.draw(
        st.dictionaries(st.integers(1, len(data)), byte, max_size=3)
    ).items():
        data[-at] = value
    try:
        back = compressor.decompress(data, like=state)
    except PayloadError:
        return
    assert layout(back) == layout(state)
    assert back["w"].isfinite().all()
