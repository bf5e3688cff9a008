"""The channel and the capture inside a Flower app that is not ours."""

import pytest
import torch
from flower_grid import run_embedded
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAvg,
)
from torch import nn

from harness import Channel, ChannelStrategy, ImageInput, InputError, LocalTraining, channel_mod


def run(channel, state, step, mods=None, rounds=2, buffers=None, wrap=lambda strategy: strategy):
    mods = [channel_mod(channel, buffers=buffers)] if mods is None else mods
    client, server = ClientApp(mods=mods), ServerApp()
    messages, results = [], []
    inner = wrap(FedAvg(fraction_evaluate=0))
    strategy = ChannelStrategy(inner, channel, capture=messages.append, buffers=buffers)

    @client.train()
    def train(message, context):
        arrays = ArrayRecord(step(message.content["arrays"].to_torch_state_dict()))
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=message)

    @server.main()
    def main(grid, context):
        results.append(strategy.start(grid, ArrayRecord(state), rounds).arrays)

    run_embedded(server, client, 2)
    return results[0].to_torch_state_dict(), messages, strategy


def test_error_feedback_lives_in_the_clients_state():
    channel = Channel(compressor={"name": "topk", "ratio": 0.5}, error_feedback=True)
    final, messages, strategy = run(
        channel, {"w": torch.zeros(2)}, lambda state: {"w": state["w"] - torch.tensor([1, 0.6])}
    )
    sent = [
        channel.compressor.decompress(m.payload)["w"].tolist() for m in messages if m.client == 1
    ]
    assert sent == [[1, 0], [0, pytest.approx(1.2)]]
    assert final["w"].tolist() == pytest.approx([-1, -1.2])
    assert 0 < strategy.bytes_up - sum(len(m.payload) for m in messages if m.round == 2) < 200
    known = nn.ParameterDict({"w": torch.zeros(2)}), ImageInput((1, 2, 2)), LocalTraining()
    assert {m.round: len(m.observation(*known).caveats) for m in messages} == {1: 0, 2: 1}


def test_a_captured_message_becomes_an_observation():
    model = nn.Sequential(nn.BatchNorm2d(1))
    final, messages, _ = run(
        Channel(), model.state_dict(), lambda state: {name: t + 1 for name, t in state.items()}
    )
    torch.testing.assert_close(final, {name: t + 2 for name, t in model.state_dict().items()})
    observation = messages[-1].observation(model, ImageInput((1, 2, 2)), LocalTraining())
    assert {name: t.item() for name, t in observation.update.items()} == {
        "0.weight": -1,
        "0.bias": -1,
    }
    assert (observation.model[0].weight.item(), model[0].weight.item()) == (2, 1)


def test_a_frozen_weight_is_observed_only_once_it_is_named():
    model = nn.Linear(1, 1)
    model.bias.requires_grad_(False)
    known = model, ImageInput((1, 1, 1)), LocalTraining()
    with pytest.raises(InputError, match=r"covers 'bias'.*buffers="):
        run(Channel(), model.state_dict(), dict)[1][0].observation(*known)
    seen = run(Channel(), model.state_dict(), dict, buffers={"bias"})[1][0].observation(*known)
    assert (list(seen.update), seen.model.bias.requires_grad) == (["weight"], False)


@pytest.mark.parametrize(
    ("wrapper", "mods"),
    [
        (DifferentialPrivacyServerSideFixedClipping, []),
        (DifferentialPrivacyClientSideFixedClipping, [fixedclipping_mod]),
    ],
)
def test_flowers_clipping_works_inside_the_channel(wrapper, mods):
    final, _, _ = run(
        Channel(),
        {"z": torch.zeros(1), "a": torch.zeros(1)},
        lambda state: {"z": state["z"] + 3, "a": state["a"] + 4},
        mods=[channel_mod(Channel()), *mods],
        wrap=lambda strategy: wrapper(strategy, 0.0, 1.0, 2),
    )
    assert {name: t.item() for name, t in final.items()} == pytest.approx({"z": 1.2, "a": 1.6})
