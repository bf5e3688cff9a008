import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from harness import Channel, GraphInput, ImageInput, InputError, LocalTraining, Observation
from harness.core.storage import load_tensors, save_tensors
from harness.modalities.images.examples import ImageExamples

INPUTS = ImageInput((1, 4, 4), count=2)


def network():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3))


def gradient_of(model):
    cross_entropy(model(torch.rand(2, 1, 4, 4)), torch.tensor([0, 2])).backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def test_it_is_a_copy_without_the_clients_statistics():
    model = network()
    gradient = gradient_of(model)
    observation = Observation.from_gradient(model, gradient, INPUTS)
    expected = copy.deepcopy(gradient)
    gradient["3.bias"].zero_()
    torch.testing.assert_close(observation.update, expected, rtol=0, atol=0)
    assert model[1].running_mean.any()
    assert not observation.model[1].running_mean.any()
    assert observation.statistics is None
    assert all(weight.grad is None for weight in observation.model.parameters())


@pytest.mark.parametrize("granted", [False, True])
def test_a_reply_gives_statistics_only_when_granted(granted, tmp_path):
    model, training = network(), LocalTraining()
    after = copy.deepcopy(model)
    training.run(after, ImageExamples(torch.rand(2, 1, 4, 4), torch.tensor([0, 1]), INPUTS))
    observation = Observation.from_weights(model, after, INPUTS, training, statistics=granted)
    observation.save(tmp_path / "o")
    assert (after[1].running_mean.numpy().tobytes() in (tmp_path / "o").read_bytes()) == granted
    torch.testing.assert_close(observation.update["3.bias"], model[3].bias - after[3].bias)


def test_it_holds_nothing_that_a_graph_layer_cached():
    from torch_geometric.nn import GCNConv, SGConv

    model = nn.ModuleList([GCNConv(3, 4, cached=True), SGConv(4, 2, cached=True)])
    edges = torch.tensor([[0, 1], [1, 0]])
    model[1](model[0](torch.rand(2, 3), edges), edges).sum().backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    public = Observation.from_gradient(model, gradient, GraphInput(3)).model
    assert (public[0]._cached_edge_index, public[1]._cached_x) == (None, None)
    assert model[1]._cached_x is not None


def test_it_survives_a_file(tmp_path):
    model = network().eval()
    gradient = gradient_of(model) | {"0.bias": None}
    channel = Channel(compressor={"name": "topk", "ratio": 0.5})
    saved = Observation.from_gradient(model, gradient, INPUTS, labels=[0, 2], channel=channel)
    saved.save(tmp_path / "o")
    with pytest.raises(InputError, match="never runs code"):
        Observation.load(tmp_path / "o")
    loaded = Observation.load(tmp_path / "o", model=network())
    torch.testing.assert_close(loaded.update, saved.update)
    torch.testing.assert_close(loaded.model.state_dict(), model.state_dict())
    assert (loaded.channel, loaded.inputs, loaded.labels.tolist()) == (channel, INPUTS, [0, 2])
    assert not loaded.model[1].training
    assert "0.bias" not in loaded.update


def test_an_update_paired_with_other_weights_is_refused():
    model = network()
    observation = Observation.from_gradient(model, gradient_of(model), INPUTS)
    with pytest.raises(InputError, match="another round's"):
        dataclasses.replace(observation, model=network())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.wieght": torch.zeros(3, 8)}, "Did you mean '3.weight'"),
        ({"3.bias": torch.zeros(4)}, r"shape \(4,\)"),
        ({"3.bias": torch.full((3,), torch.nan)}, "NaN"),
    ],
)
def test_a_wrong_gradient_is_refused(change, message):
    model = network()
    with pytest.raises(InputError, match=message):
        Observation.from_gradient(model, gradient_of(model) | change, INPUTS)


def test_a_custom_loss_must_be_passed_again(tmp_path):
    model = network()
    loss = nn.MultiMarginLoss()
    Observation.from_gradient(model, gradient_of(model), INPUTS, loss_fn=loss).save(tmp_path / "o")
    with pytest.raises(InputError, match="loss_fn"):
        Observation.load(tmp_path / "o", model=model)
    assert Observation.load(tmp_path / "o", model=model, loss_fn=loss).loss_fn is loss


def test_a_newer_format_is_refused_by_name(tmp_path):
    model = network()
    Observation.from_gradient(model, gradient_of(model), INPUTS).save(tmp_path / "o")
    tensors, header = load_tensors(tmp_path / "o", "observation")
    save_tensors(tmp_path / "o", "observation", tensors, header | {"format_version": 3})
    with pytest.raises(InputError, match="format_version 3"):
        Observation.load(tmp_path / "o", model=model)


@pytest.mark.parametrize("fresh", [None, torch.zeros(1)])
def test_non_persistent_buffers_are_saved(tmp_path, fresh):
    model, other, path = network(), network(), tmp_path / "seen.safetensors"
    model[0].register_buffer("mask", torch.tensor([2.0, 3.0]), persistent=False)
    other[0].register_buffer("mask", fresh, persistent=False)
    Observation.from_gradient(model, gradient_of(model), INPUTS).save(path)
    loaded = Observation.load(path, model=other).model
    assert loaded[0].mask.tolist() == [2, 3]
    assert "0.mask" not in loaded.state_dict()
    with pytest.raises(InputError, match="no non-persistent buffer"):
        Observation.load(path, model=network())


@pytest.mark.parametrize("flag", ["probe", "crafted"])
def test_a_side_message_is_marked_in_its_file_and_no_other_is(flag, tmp_path):
    model = network()
    real = Observation.from_gradient(model, gradient_of(model), INPUTS)
    real.save(tmp_path / "real")
    dataclasses.replace(real, **{flag: True}).save(tmp_path / "side")
    assert flag not in load_tensors(tmp_path / "real", "observation")[1]
    assert not getattr(Observation.load(tmp_path / "real", model=model), flag)
    side = Observation.load(tmp_path / "side", model=model)
    assert (side.probe, side.crafted) == (flag == "probe", flag == "crafted")
