"""Messages that hold more than the weights, in either direction."""

import copy

import pytest
import torch
from flower_grid import run_embedded
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

from harness import Channel, ChannelStrategy, ImageInput, InputError, LocalTraining, channel_mod
from harness.flower.envelope import Extra, Sender, opened, sealed

DENSE = Channel()


class Controlled(FedAvg):
    """Sends a control variate beside the weights, and keeps the replies' other records."""

    def configure_train(self, server_round, arrays, config, grid):
        messages = list(super().configure_train(server_round, arrays, config, grid))
        messages[0].content["control"] = ArrayRecord({"w": torch.full((2,), 7.0)})
        return messages

    def aggregate_train(self, server_round, replies):
        self.others = {}
        for reply in replies:
            for key in reply.content.keys() - {self.arrayrecord_key, "metrics"}:
                self.others[key] = reply.content.pop(key)
        return super().aggregate_train(server_round, replies)


def run(more, channel=DENSE, *, key="arrays", outer=(), state=None, **both):
    """Each client lowers the weights by (3, 0), and adds the records `more(message)`."""
    client, server = ClientApp(mods=[*outer, channel_mod(channel, **both)]), ServerApp()
    messages, results = [], []
    inner = Controlled(fraction_evaluate=0, arrayrecord_key=key)
    wrapper = ChannelStrategy(inner, channel, capture=messages.append, **both)

    @client.train()
    def train(message, context):
        start = message.content[key].to_torch_state_dict()
        arrays = ArrayRecord({name: t - torch.tensor([3.0, 0]) for name, t in start.items()})
        records = more(message) | {key: arrays, "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(records), reply_to=message)

    @server.main()
    def main(grid, context):
        results.append(wrapper.start(grid, ArrayRecord(state or {"w": torch.zeros(2)}), 2).arrays)

    run_embedded(server, client, 2)
    return results[0].to_torch_state_dict(), messages, wrapper


def observed(message):
    model = nn.ParameterDict({"w": torch.zeros(2)})
    return message.observation(model, ImageInput((1, 1, 2)), LocalTraining())


def test_every_record_arrives_as_it_left():
    def more(message):
        control = message.content["control"].to_torch_state_dict()["w"]
        return {
            "control": ArrayRecord({"w": control + 1}),
            "counts": ArrayRecord({"n": torch.tensor([2**40 + 1, 0]), "on": torch.tensor(True)}),
            "notes": ConfigRecord({"empty": "", "none": []}),
        }

    final, messages, wrapper = run(more)
    others = wrapper.strategy.others
    assert final["w"].tolist() == [-6, 0]
    assert others["control"]["w"].numpy().tolist() == [8, 8]
    counts = others["counts"].to_torch_state_dict()
    torch.testing.assert_close(
        counts, {"n": torch.tensor([2**40 + 1, 0]), "on": torch.tensor(True)}
    )
    assert dict(others["notes"]) == {"empty": "", "none": []}
    seen = observed(messages[0])
    assert seen.extras["control/w"].tolist() == [8, 8]
    assert seen.broadcast_extras["control/w"].tolist() == [7, 7]
    assert "also holds extras" in seen.caveats[0]


def test_one_clip_covers_the_update_and_the_extras():
    control = {"control": ArrayRecord({"w": torch.tensor([0.0, 4])})}
    final, _, wrapper = run(lambda _: control, Channel(defences=[{"name": "clip", "norm": 1.0}]))
    assert final["w"].tolist() == pytest.approx([-1.2, 0])
    assert wrapper.strategy.others["control"]["w"].numpy().tolist() == pytest.approx([0, 0.8])
    assert control["control"]["w"].numpy().tolist() == [0, 4]


def test_what_goes_around_a_defence_is_named_and_counted(caplog):
    channel = Channel(defences=["clip"])
    _, messages, quiet = run(lambda _: {}, channel)
    assert observed(messages[0]).caveats == ()
    more = {
        "notes": ConfigRecord({"blob": bytes(1000)}),
        "more": MetricRecord({"loss": [1.0, 2.0]}),
    }
    _, messages, wrapper = run(lambda _: more, channel)
    assert wrapper.bytes_up - quiet.bytes_up == 2 * (len("blob") + 1000 + len("loss") + 16)
    assert observed(messages[0]).caveats[0].endswith("away: blob, loss.")
    assert caplog.text.count("went around the client's defences") == 1


def test_arrays_in_another_kind_of_reply_draw_a_warning(caplog):
    client, server = ClientApp(mods=[channel_mod(Channel(defences=["clip"]))]), ServerApp()

    @client.query()
    def query(message, context):
        return Message(RecordDict({"mean": ArrayRecord({"x": torch.ones(1)})}), reply_to=message)

    @server.main()
    def main(grid, context):
        grid.send_and_receive([Message(RecordDict(), grid.get_node_ids()[0], "query")])

    run_embedded(server, client, 1)
    assert "a 'query' reply go around" in caplog.text


def test_error_feedback_takes_extras_that_come_and_go():
    def more(message):
        size = message.content["config"]["server-round"]
        return {"control": ArrayRecord({"w": torch.ones(size), f"only {size}": torch.ones(1)})}

    wrapper = run(more, Channel(compressor="sign", error_feedback=True))[2]
    assert (list(wrapper.strategy.others["control"]), wrapper.rejected) == (["w", "only 2"], {})


def test_the_weights_record_must_be_known():
    with pytest.raises(InputError, match="arrayrecord_key="):
        run(lambda _: {}, key="model")
    assert run(lambda _: {}, key="model", arrayrecord_key="model")[0]["w"].tolist() == [-6, 0]


def test_a_tied_weight_travels_once():
    weight = nn.Parameter(torch.zeros(2))
    model = nn.ParameterDict({"w": weight, "z": weight})
    final, messages, wrapper = run(lambda _: {}, state=model.state_dict(), model=model)
    assert {name: t.tolist() for name, t in final.items()} == {"w": [-6, 0], "z": [-6, 0]}
    assert list(messages[0].observation(model, ImageInput((1, 1, 2)), LocalTraining()).update) == [
        "w"
    ]
    assert copy.copy(wrapper).bytes_up == wrapper.bytes_up


def with_extra(extra):
    def edit(content):
        content["arrays"] = sealed(Sender(client=0, extras=[extra]), opened(content["arrays"])[1])

    return edit


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: content.update(late=ArrayRecord({"x": torch.ones(1)})), "first in mods"),
        (with_extra(Extra("big", "x", (2**40,), "float32")), "pass the limit"),
        (with_extra(Extra("metrics", "x", (1,), "float32")), "would replace"),
        (with_extra(Extra("arrays", "w", (2,), "float32")), "would replace"),
    ],
)
def test_a_reply_with_parts_out_of_place_is_refused(edit, cause):
    def outer(message, context, call_next):
        reply = call_next(message, context)
        edit(reply.content)
        return reply

    with pytest.raises(InputError, match=cause):
        run(lambda _: {}, outer=[outer])
