import hashlib
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import InputError, PayloadError, build_compressor
from harness.channel import payload as wire
from harness.channel.payload import fingerprint, from_bytes, to_bytes


def framed(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_safetensors_reads_what_is_written(dtype):
    grid = torch.arange(6).view(2, 3).to(dtype)
    tensors = {"odd": torch.ones(3).bool(), 'é"': grid.T, "tied": grid, "scalar": grid[1, 1]}
    read = safetensors.torch.load(to_bytes(tensors))
    assert {n: (t.dtype, t.tolist()) for n, t in read.items()} == {
        n: (t.dtype, t.tolist()) for n, t in tensors.items()
    }


def test_what_safetensors_cannot_hold_is_refused_by_name():
    with pytest.raises(PayloadError, match=r"'z'.*complex128"):
        to_bytes({"z": torch.zeros(1, dtype=torch.complex128)})
    with pytest.raises(InputError, match="'a:b'"):
        build_compressor("dense").compress({"a:b": torch.zeros(1)})


def test_every_truncation_and_every_flipped_bit_is_refused():
    data = to_bytes({"w": torch.randn(3), "n": torch.tensor(1)}, origin="start")
    assert from_bytes(data)[1]["origin"] == "start"
    damaged = [data[:length] for length in range(len(data))] + [data + b"\0"]
    for at, byte in enumerate(data):
        damaged += [data[:at] + bytes([byte ^ 1 << bit]) + data[at + 1 :] for bit in range(8)]
    for candidate in damaged:
        with pytest.raises(PayloadError):
            from_bytes(candidate)


numbers = st.sampled_from([-1, 0, 1, 2, 4, 8, 2**31, 2**63 - 1, 2**64 - 1, 1.5, None, "1"])
entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["F32", "U8", "BOOL", "F4", "F8_E8M0", "F33", 3]),
        "shape": st.lists(numbers, max_size=4),
        "data_offsets": st.one_of(st.just([0, 0]), st.lists(numbers, max_size=3)),
    }
)
keys = st.sampled_from(["w", "w:like", "w:", ":compressor", "__metadata__"])


@settings(max_examples=150)
@given(st.one_of(st.dictionaries(keys, entries | numbers, max_size=2), numbers, st.binary()))
def test_a_fuzzed_header_is_read_or_refused(header):
    try:
        tensors = build_compressor("dense").decompress(framed(header))
    except PayloadError:
        return
    assert all(tensor.numel() == 0 for tensor in tensors.values())


def test_a_name_given_twice_is_refused():
    entry = b'"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
    assert from_bytes(framed(b"{%s}" % entry, b"\7"))[0]["w"].tolist() == [7]
    with pytest.raises(PayloadError, match="twice"):
        from_bytes(framed(b"{%s,%s}" % (entry, entry), b"\7"))
    sign, state = build_compressor("sign"), {"w": torch.ones(2)}
    with pytest.raises(PayloadError, match="'w' twice"):
        sign.decompress(sign.compress(state) | state)


def test_a_newer_format_and_a_deeply_nested_header_are_refused():
    with pytest.raises(PayloadError, match="format_version 99"):
        from_bytes(to_bytes({}, format_version=99))
    with pytest.raises(PayloadError, match="corrupt"):
        from_bytes(framed(b"[" * 100_000))


def test_a_few_bytes_cannot_declare_a_huge_tensor():
    compressor, state = build_compressor("topk", ratio=1e-15), {"w": torch.ones(4)}
    data = to_bytes(compressor.compress(state) | {"w:like": torch.empty(0, 2**20, 2**20)})
    with pytest.raises(PayloadError, match="The limit is 1,073,741,824"):
        compressor.decompress(data)
    with pytest.raises(PayloadError, match=r"the model's is \(4,\)"):
        compressor.decompress(data, like=state)


def test_a_payload_past_the_limit_is_neither_written_nor_read(monkeypatch, tmp_path):
    state, dense = {"w": torch.ones(100)}, build_compressor("dense")
    data = to_bytes(state)
    (tmp_path / "large").write_bytes(data)
    monkeypatch.setattr(wire, "MAX_PAYLOAD_BYTES", 300)
    for source in (data, tmp_path / "large"):
        with pytest.raises(PayloadError, match="The limit is 300"):
            dense.decompress(source)
    with pytest.raises(PayloadError, match="The limit is 300"):
        to_bytes(state)


def test_an_unreadable_path_is_named(tmp_path):
    (tmp_path / "empty").touch()
    for path in (tmp_path / "missing", tmp_path / "empty", tmp_path):
        with pytest.raises(PayloadError, match=path.name):
            build_compressor("dense").decompress(path)


def test_the_fingerprint_hashes_names_and_values_in_name_order():
    weights = {"b": torch.tensor(1.0).bfloat16(), "a": torch.tensor([[1, 2], [3, 4]]).byte().T}
    assert fingerprint(weights) == hashlib.sha256(b"a\1\3\2\4b\x80\x3f").hexdigest()[:16]
