"""A Flower app that is not ours, set up wrongly or with clients that fail."""

import pytest
import torch
from flower_grid import run_embedded
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as flower
from torch import nn

from harness import (
    Channel,
    ChannelStrategy,
    Defence,
    ImageInput,
    InputError,
    LocalTraining,
    channel_mod,
)
from harness.channel.payload import from_bytes

DENSE, NOISY = Channel(), Channel(defences=["clip", "noise"])


def lower(state, client):
    return {name: tensor - float(name == "w") for name, tensor in state.items()}


def run(state=None, step=lower, *, mods=None, strategy=None, channel=DENSE, examples=1):
    """The final state, the captured messages, and the strategy."""
    client = ClientApp(mods=[channel_mod(channel)] if mods is None else mods)
    server, messages, results = ServerApp(), [], []
    inner = strategy or flower.FedAvg(fraction_evaluate=0)
    wrapper = ChannelStrategy(inner, channel, capture=messages.append)

    @client.train()
    def train(message, context):
        start = message.content["arrays"].to_torch_state_dict()
        arrays = ArrayRecord(step(start, context.node_config["partition-id"]))
        metrics = MetricRecord({"num-examples": examples})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @server.main()
    def main(grid, context):
        results.append(wrapper.start(grid, ArrayRecord(state or {"w": torch.zeros(2)}), 2).arrays)

    run_embedded(server, client, 2)
    return results[0].to_torch_state_dict(), messages, wrapper


@pytest.mark.parametrize(("fault", "reason"), [("raises", "out of tea"), ("nan", "NaN")])
def test_a_failure_and_its_reason_are_logged(fault, reason, caplog):
    def step(state, client):
        if client and fault == "raises":
            raise ValueError("out of tea")
        return {"w": state["w"] - (torch.nan if client else 1)}

    final, _, wrapper = run(step=step)
    assert final["w"].tolist() == [-2, -2]
    assert "1 results and 1 failures" in caplog.text
    assert reason in caplog.text
    assert [reason in why for why in wrapper.rejected.values()] == [True]


@pytest.mark.parametrize(
    ("mods", "cause"),
    [
        ([], "have channel_mod"),
        ([channel_mod(Channel(compressor="sign"))], "made by the compressor .*sign"),
        ([channel_mod(DENSE, buffers={"b"})], "lacks the model's tensor 'b'"),
        ([channel_mod(DENSE, buffers={"bb"})], "sends no 'bb'. Did you mean 'b'"),
        ([channel_mod(DENSE, model=nn.Linear(1, 1))], "The model has no tensor 'w'"),
    ],
)
def test_two_sides_that_are_not_set_up_alike_stop_the_run(mods, cause):
    with pytest.raises(InputError, match=cause):
        run({"w": torch.zeros(2), "b": torch.zeros(1)}, mods=mods)


def test_defences_that_the_server_does_not_know_of_are_a_caveat(caplog):
    _, messages, _ = run(mods=[channel_mod(NOISY)])
    known = nn.ParameterDict({"w": torch.zeros(2)}), ImageInput((1, 2, 2)), LocalTraining()
    assert "noise" in messages[0].observation(*known).caveats[0]
    assert "The client applied the defences" in caplog.text


def test_a_strategy_may_send_each_node_other_weights():
    class Shifting(flower.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            start = arrays.to_torch_state_dict()["w"]
            return [
                Message(RecordDict({"arrays": ArrayRecord({"w": start + 10 * at})}), node, "train")
                for at, node in enumerate(grid.get_node_ids())
            ]

    final, _, wrapper = run(strategy=Shifting(fraction_evaluate=0))
    assert (final["w"].tolist(), wrapper.rejected) == ([8, 8], {})


def test_what_never_changes_never_travels():
    constants = {"mask": torch.tensor([0, -torch.inf]), "norm.running_var": torch.full((900,), 4.0)}
    final, messages, wrapper = run({"w": torch.zeros(2), **constants}, channel=NOISY)
    torch.testing.assert_close({name: final[name] for name in constants}, constants, rtol=0, atol=0)
    assert list(from_bytes(messages[0].payload)[0]) == ["w"]
    assert wrapper.bytes_up < 900 * 4


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda inner: flower.DifferentialPrivacyServerSideFixedClipping(inner, 0.0, 1.0, 2),
        lambda inner: flower.DifferentialPrivacyServerSideAdaptiveClipping(inner, 0.0, 2),
    ],
)
def test_server_side_clipping_takes_an_update_of_zero(wrapper):
    state = {"w": torch.tensor([0.0, 0.3])}
    strategy = wrapper(flower.FedAvg(fraction_evaluate=0))
    assert run(state, lambda state, _: state, strategy=strategy)[0]["w"].equal(state["w"])


def test_a_trimmed_mean_that_trims_nothing_says_so(caplog):
    run(strategy=flower.FedTrimmedAvg(fraction_evaluate=0))
    assert "trims nothing" in caplog.text


def test_an_observation_takes_its_count_from_the_message():
    message, model = run(examples=4)[1][0], nn.ParameterDict({"w": torch.zeros(2)})
    seen = message.observation(model, ImageInput((1, 2, 2)), LocalTraining())
    assert (seen.inputs, seen.caveats) == (ImageInput((1, 2, 2), 4), ())
    told = message.observation(model, ImageInput((1, 2, 2), 1), LocalTraining())
    assert told.inputs.count == 1
    assert "reports 4 examples" in told.caveats[0]
    assert ImageInput((1, 2, 2)) == ImageInput((1, 2, 2), 1)


def test_a_mods_noise_cannot_be_enumerated():
    class Spy(Defence):
        def apply(self, update, generator):
            narrow = torch.Generator().manual_seed(generator.initial_seed())
            is_guessed = torch.rand(2, generator=narrow).equal(torch.rand(2, generator=generator))
            return {"w": torch.full((2,), float(is_guessed))}

    assert run(channel=Channel(defences=[Spy()]))[0]["w"].tolist() == [0, 0]


def test_a_complex_weight_and_a_defence_of_batches_are_refused():
    with pytest.raises(InputError, match="'w' is complex"):
        run({"w": torch.tensor([0.7 + 0.4j])})

    class Blur(Defence):
        def defend_batch(self, inputs, targets, generator):
            return inputs.mean(0, keepdim=True).expand_as(inputs), targets

    with pytest.raises(InputError, match="acts inside training steps"):
        channel_mod(Channel(defences=[Blur()]))


def test_a_reply_of_another_shape_is_not_broadcast():
    with pytest.raises(InputError, match="'w' has another shape"):
        run(step=lambda state, _: {"w": torch.ones(1)})


def test_statistics_that_escape_a_dp_wrappers_noise_are_named(caplog):
    inner = flower.FedAvg(fraction_evaluate=0)
    strategy = flower.DifferentialPrivacyServerSideFixedClipping(inner, 1.0, 1.0, 2)
    state = {"w": torch.zeros(2), "running_mean": torch.zeros(1)}
    run(state, lambda state, _: {name: t + 1 for name, t in state.items()}, strategy=strategy)
    assert "'running_mean' go around the strategy" in caplog.text


def test_error_feedback_that_the_server_does_not_know_of_is_a_caveat():
    _, messages, _ = run(mods=[channel_mod(Channel(error_feedback=True))])
    assert "error_feedback=True" in messages[0].caveats[0]
