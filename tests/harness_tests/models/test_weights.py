import argparse

import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from harness import InputError
from harness.models.weights import load_weights, read_weights


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))


WRITERS = {
    "safetensors": save_file,
    "torch": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "state_dict": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "model": lambda state, path: torch.save({"model": state, "optimizer": {"state": {}}}, path),
}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize("writer", WRITERS)
def test_checkpoints_load_however_they_were_saved(tmp_path, writer, prefix):
    state, model, file = network().state_dict(), network(), tmp_path / "weights.bin"
    WRITERS[writer]({prefix + name: tensor for name, tensor in state.items()}, file)
    load_weights(model, file)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert read_weights(file).keys() == state.keys()


def test_the_model_itself_may_be_wrapped(tmp_path):
    state, model = network().state_dict(), nn.ModuleDict({"module": network()})
    save_file(state, tmp_path / "w")
    load_weights(model, tmp_path / "w")
    torch.testing.assert_close(model.module.state_dict(), state)


def test_tied_weights_may_be_stored_once(tmp_path):
    source, model = network(), network()
    for tied in (source, model):
        tied[2].weight = tied[0].weight
    save_model(source, tmp_path / "w")
    load_weights(model, tmp_path / "w")
    torch.testing.assert_close(model.state_dict(), source.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"2.bias": None}, "lacks the model's tensor '2.bias'"),
        ({"2.bias": None, "2.bais": torch.ones(3)}, "'2.bais' .* Did you mean '2.bias'"),
        ({"2.bias": torch.ones(4)}, r"'2.bias' has the shape \(4,\), but the model's is \(3,\)"),
        ({"2.bias": torch.ones(3, dtype=torch.int8)}, "'2.bias' holds torch.int8"),
        ({"2.bias": torch.full((3,), torch.nan)}, "'2.bias' holds NaN"),
    ],
)
def test_a_mismatch_names_the_tensor_and_changes_nothing(tmp_path, changes, message):
    state, model = network().state_dict() | changes, network()
    before = model[0].weight.clone()
    save_file({name: t for name, t in state.items() if t is not None}, tmp_path / "w")
    with pytest.raises(InputError, match=message):
        load_weights(model, tmp_path / "w")
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (network(), "could run code"),
        ({"model": {"w": torch.ones(1)}, "args": argparse.Namespace()}, "argparse.Namespace"),
        ([torch.ones(1)], "no tensors by name"),
        ({"epoch": 3, "generator": {"w": torch.ones(1)}}, "'epoch' is no named tensor"),
    ],
)
def test_a_file_that_is_no_state_dict_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "w.pt")


@pytest.mark.parametrize("writer", ["safetensors", "torch", "legacy"])
def test_a_missing_or_truncated_file_is_named(tmp_path, writer):
    file = tmp_path / "weights.bin"
    with pytest.raises(InputError, match=r"weights\.bin cannot be read"):
        read_weights(file)
    WRITERS[writer](network().state_dict(), file)
    content = file.read_bytes()
    for size in (0, 5, 40, len(content) // 2, len(content) - 1):
        file.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"weights\.bin"):
            read_weights(file)
