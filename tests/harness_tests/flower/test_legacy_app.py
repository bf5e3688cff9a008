"""The channel inside an app of NumPyClients and a legacy strategy."""

import copy

import numpy as np
import pytest
import torch
from flower_grid import run_embedded
from flwr.client import Client, NumPyClient
from flwr.client.mod import fixedclipping_mod
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server import strategy as legacy
from flwr.serverapp import ServerApp
from torch import nn

import attacks
from harness import Channel, ChannelStrategy, ImageInput, InputError, LocalTraining, channel_mod

DENSE = Channel()
IMAGES = torch.rand(3, 4, 1, 4, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, 1, 2, 3])


def network(norm=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(64) if norm else nn.Identity()
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 64), middle, nn.ReLU(), nn.Linear(64, 4))


def arrays_of(model):
    return [tensor.numpy().copy() for tensor in model.state_dict().values()]


def training(model):
    def fit(client, arrays, config):
        own, count = copy.deepcopy(model), 2 + client
        own.load_state_dict(dict(zip(own.state_dict(), map(torch.tensor, arrays), strict=True)))
        nn.functional.cross_entropy(own(IMAGES[client, :count]), LABELS[:count]).backward()
        torch.optim.SGD(own.parameters(), 0.1 + config.get("proximal_mu", 0)).step()
        return arrays_of(own), count, {}

    return fit


def stepping(step):
    return lambda client, arrays, config: (step(client, arrays), 1, {})


def run(start, fit, strategy=legacy.FedAvg, channel=DENSE, *, mods=None, rounds=2, **both):
    """The final arrays, the captured messages, and the strategy. With no channel, the bare app."""
    history, messages = [], []

    class Own(NumPyClient):
        def __init__(self, number):
            self.number = number

        def fit(self, parameters, config):
            return fit(self.number, parameters, config)

        def evaluate(self, parameters, config):
            return 0.5, 1, {}

    def client_fn(context):
        return (
            fit if isinstance(fit, Client) else Own(context.node_config["partition-id"]).to_client()
        )

    made = strategy(
        initial_parameters=ndarrays_to_parameters(start),
        evaluate_fn=lambda number, arrays, config: history.append(arrays),
    )
    if channel is not None:
        made = ChannelStrategy(made, channel, capture=messages.append, **both)
    if mods is None:
        mods = [] if channel is None else [channel_mod(channel, **both)]
    parts = ServerAppComponents(strategy=made, config=ServerConfig(num_rounds=rounds))
    run_embedded(ServerApp(server_fn=lambda context: parts), ClientApp(client_fn, mods), 3)
    return history[-1], messages, made


def clipped(wrapper):
    return lambda **settings: wrapper(legacy.FedAvg(**settings), 0.5, 0.05, 3)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("strategy", "norm", "inner_mods"),
    [
        (legacy.FedAvg, True, []),
        (lambda **settings: legacy.FedAdam(tau=1e-2, **settings), True, []),
        (lambda **settings: legacy.FedProx(proximal_mu=0.3, **settings), False, []),
        (clipped(legacy.DifferentialPrivacyServerSideFixedClipping), False, []),
        (clipped(legacy.DifferentialPrivacyClientSideFixedClipping), False, [fixedclipping_mod]),
    ],
)
def test_the_dense_channel_changes_nothing(strategy, norm, inner_mods, named):
    model = network(norm)
    app, both = (arrays_of(model), training(model), strategy), {"model": model} if named else {}
    np.random.seed(0)  # noqa: NPY002  Flower's noise.
    expected = run(*app, None, mods=inner_mods)[0]
    np.random.seed(0)  # noqa: NPY002
    final, messages, wrapper = run(*app, mods=[channel_mod(DENSE, **both), *inner_mods], **both)
    assert isinstance(wrapper, legacy.Strategy)
    assert [(m.round, m.client, m.examples) for m in messages[3:]] == [
        (2, 0, 2),
        (2, 1, 3),
        (2, 2, 4),
    ]
    assert not np.allclose(expected[0], app[0][0], atol=1e-3)
    assert final[0].dtype == np.float32
    for got, wanted, start in zip(final, expected, app[0], strict=True):
        if start.dtype.kind == "f":  # Flower's mean truncates each client's share of a counter.
            np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_captured_message_is_inverted():
    model = network()
    messages = run(arrays_of(model), training(model), model=model)[1]
    steps = LocalTraining(optimizer={"optimizer": "sgd", "learning_rate": 0.1})
    observation = messages[3].observation(network(), ImageInput((1, 4, 4)), steps)
    found = attacks.invert(observation, method="closed-form")
    torch.testing.assert_close(
        found.inputs[found.labels.argsort()], IMAGES[0, :2], atol=2e-3, rtol=0
    )
    assert observation.caveats == ()


def test_without_a_model_it_says_what_it_assumes(caplog):
    model = network()
    message = run(arrays_of(model), training(model))[1][0]
    assert caplog.text.count("The arrays have no names") == 1
    with pytest.raises(InputError, match="Pass model="):
        message.observation(model, ImageInput((1, 4, 4)), LocalTraining())


def test_error_feedback_and_bytes():
    channel, sizes = Channel(compressor={"name": "topk", "ratio": 0.001}, error_feedback=True), []

    def measure(message, context, call_next):
        reply = call_next(message, context)
        if message.metadata.message_type == "train":
            sizes.append(sum(record.count_bytes() for record in reply.content.values()))
        return reply

    step = np.pad(np.float32([1, 0.6]), (0, 998))
    fit, mods = stepping(lambda _, arrays: [arrays[0] - step]), [measure, channel_mod(channel)]
    final, _, wrapper = run([np.zeros(1000, "f")], fit, channel=channel, mods=mods)
    assert final[0][:3].tolist() == pytest.approx([-1, -1.2, 0])
    assert wrapper.bytes_up == pytest.approx(sum(sizes[3:]), abs=3 * len("senderupdate"))
    assert wrapper.bytes_up < 3 * 4000 / 4 < 3 * 4000 < wrapper.bytes_down


def test_a_model_tells_trained_frozen_tied_and_statistics_apart():
    model = nn.Sequential(
        nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2, affine=False)
    )
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    start = arrays_of(model)
    fit = stepping(lambda _, arrays: [a if at == 1 else a + 1 for at, a in enumerate(arrays)])
    channel = Channel(defences=[{"name": "clip", "norm": 1.0}])
    final, messages, _ = run(start, fit, channel=channel, model=model, rounds=1)
    moved = [float((after - before).mean()) for after, before in zip(final, start, strict=True)]
    assert moved[:5] == pytest.approx([0.5, 0, 0.5, 1, 1], abs=1e-6)
    seen = messages[0].observation(model, ImageInput((1, 1, 2)), LocalTraining())
    assert list(seen.update) == ["0.weight"]
    assert "went around the client's defences" in seen.caveats[0]
    assert "2.running_mean" in seen.caveats[0]
    with pytest.raises(InputError, match=r"changed '0.bias', which is frozen"):
        run(start, stepping(lambda _, arrays: [a + 1 for a in arrays]), model=model)


def test_a_list_may_hold_parameters_alone_and_extras_after_them():
    model = nn.BatchNorm1d(2)
    start = [np.ones(2, "f"), np.zeros(2, "f"), np.zeros(3, "f")]
    fit = stepping(lambda _, arrays: [arrays[0] + 1, arrays[1], np.float32([1, 2, 3])])
    final, messages, _ = run(start, fit, model=model)
    assert [array.tolist() for array in final] == [[3, 3], [0, 0], [1, 2, 3]]
    seen = messages[0].observation(model, ImageInput((1, 1, 2)), LocalTraining())
    assert [t.tolist() for t in seen.extras.values()] == [[1, 2, 3]]


@pytest.mark.parametrize(("fault", "reason"), [("raises", "out of tea"), ("damage", "corrupt")])
def test_failures_reach_the_strategy(fault, reason, caplog):
    seen = []

    class Watching(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            seen.extend(map(str, failures))
            return super().aggregate_fit(server_round, results, failures)

    def step(client, arrays):
        if client == 1 and fault == "raises":
            raise ValueError("out of tea")
        return [arrays[0] - 1 - 9 * (client == 1)]

    def damage(message, context, call_next):
        reply = call_next(message, context)
        if context.node_config["partition-id"] == 1:
            for record in reply.content.array_records.values():
                record["update"].data = record["update"].data[:-1]
        return reply

    mods = [damage, channel_mod(DENSE)]
    final, _, wrapper = run([np.zeros(1, "f")], stepping(step), Watching, mods=mods)
    assert final[0].tolist() == [-2]
    assert [reason in why for why in (*seen, *wrapper.rejected.values())] == [True] * 3
    assert reason in caplog.text


def test_a_failed_status_takes_no_arrays_with_it():
    class Failing(Client):
        def fit(self, ins):
            return FitRes(Status(Code.FIT_NOT_IMPLEMENTED, "not today"), ins.parameters, 1, {})

    class Watching(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            self.tensors = [result.parameters.tensors for _, result in failures]
            return None, {}

    wrapper = run([np.zeros(1, "f")], Failing(), Watching)[2]
    assert wrapper.strategy.tensors == [[]] * 3
    assert list(wrapper.rejected.values()) == ["not today"] * 3


@pytest.mark.parametrize(
    ("mods", "cause"),
    [
        ([], "have channel_mod"),
        ([channel_mod(Channel(compressor="sign"), model=network())], "by the compressor .*sign"),
        ([channel_mod(DENSE)], "need the same channel, model="),
        ([channel_mod(DENSE, model=nn.Linear(1, 1))], "do not start with the shapes"),
    ],
)
def test_two_sides_that_are_not_set_up_alike_stop_the_run(mods, cause):
    model = network()
    with pytest.raises(InputError, match=cause):
        run(arrays_of(model), training(model), mods=mods, model=model)


def test_seeded_noise_differs_by_round_at_equal_weights():
    class Stuck(legacy.FedAvg):
        def aggregate_fit(self, server_round, results, failures):
            return None, {}

    channel = Channel(defences=["noise"])
    app = [np.zeros(2, "f")], stepping(lambda _, arrays: arrays), Stuck, channel
    first, second = (
        [m.payload for m in run(*app, mods=[channel_mod(channel, seed=1)])[1]] for _ in "12"
    )
    assert first == second
    assert len(set(first)) == 6
