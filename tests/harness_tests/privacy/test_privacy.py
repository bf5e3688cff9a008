import copy

import numpy as np
import pytest
import torch
from federations import WITH_BATCH_NORM, tiny, trained, weights_of
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy

import scenarios
from harness import Channel, ImageInput, InputError, LocalTraining, Observation
from harness.core.randomness import secret_seed, torch_stream
from harness.modalities.images.examples import ImageExamples
from harness.training.rules import DPSGD

CLIP, NOISE = {"name": "clip", "norm": 0.5}, {"name": "noise", "std": 2.0}
DP_SGD = {"batch_size": 100, "rule": {"name": "dp-sgd", "noise_multiplier": 1.5}}
ALL_AT_ONCE = DP_SGD | {"batch_size": 1000}


class ExtendedDPSGD(DPSGD):
    pass


class Centring(nn.Linear):
    def __init__(self):
        super().__init__(64, 10)
        self.register_buffer("centre", torch.zeros(()))

    def forward(self, images):
        if self.training:
            self.centre.lerp_(images.mean(), 0.5)
        return super().forward(images.flatten(1) - self.centre)


def opacus_epsilon(multiplier, rate, steps):
    accountant = PRVAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(1e-5)


def through(defences, update):
    channel = Channel(defences=defences)
    return channel.receive(channel.send(update, origin="", seed=1)[0], origin="", like=update)


def test_clipping_is_over_all_tensors_and_spares_small_updates():
    update = {"a": torch.tensor([3.0]), "b": torch.tensor([4.0])}
    torch.testing.assert_close(through([CLIP], update), {n: t / 10 for n, t in update.items()})
    small = {"a": torch.tensor([0.3]), "b": torch.zeros(1)}
    torch.testing.assert_close(through([CLIP], small), small)
    assert not through([CLIP], {"a": torch.zeros(3)})["a"].any()


def test_noise_has_its_size_and_is_fresh_in_every_message(tmp_path):
    config = tiny(defences=[CLIP, NOISE], capture={"rounds": [1, 2], "count": 2})
    seen = [
        Observation.load(f).update["6.weight"]
        for f in scenarios.federate(config, tmp_path).observations()
    ]
    noise = torch.stack(seen).flatten(1)
    assert noise.std().item() == pytest.approx(2.0, rel=0.05)
    assert (noise.corrcoef() - torch.eye(4)).abs().max() < 0.15


@pytest.mark.parametrize("count", [1, 6])
def test_a_dp_sgd_step_is_opacus_step(count):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(8, 3))
    images, labels = torch.rand(count, 1, 4, 4), torch.arange(count) % 3
    reference = copy.deepcopy(model)
    optimizer = DPOptimizer(
        torch.optim.SGD(reference.parameters(), lr=0.1),
        noise_multiplier=0,
        max_grad_norm=2.0,
        expected_batch_size=count,
    )
    cross_entropy(GradSampleModule(reference)(images.requires_grad_()), labels).backward()
    optimizer.step()

    training = LocalTraining(rule=DPSGD(clip=2.0, noise_multiplier=0))
    training.run(model, ImageExamples(images.detach(), labels, ImageInput((1, 4, 4))))
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_dp_sgd_samples_and_adds_noise_as_the_accountant_assumes():
    examples = ImageExamples(
        torch.zeros(40, 1, 20, 20), torch.zeros(40).long(), ImageInput((1, 20, 20))
    )
    training = LocalTraining(batch_size=2, epochs=5, rule=DPSGD(clip=0.5, noise_multiplier=3))
    batches = training.rule.sample(
        examples, 20 * training.schedule(40), torch.Generator().manual_seed(0)
    )
    sizes = torch.tensor([float(len(batch)) for batch in batches])
    assert sizes.min() == 0
    assert (sizes.mean().item(), sizes.var().item()) == pytest.approx((2, 1.9), rel=0.1)

    model = nn.Sequential(nn.Flatten(), nn.Linear(400, 5))
    start = model[1].weight.detach().clone()
    training.run(model, examples, secret=torch.Generator().manual_seed(0))
    # Black images give the weights no gradient, so what moves them is 100 steps of noise.
    assert (model[1].weight - start).std().item() == pytest.approx(0.1 * 1.5 / 2 * 10, rel=0.05)


def test_client_epsilon_counts_the_busiest_clients_messages(tmp_path):
    config = tiny(defences=[CLIP, NOISE], rounds=4, clients_per_round=2, compressor="topk",
                  capture={"rounds": [1, 2, 3, 4], "count": 2})  # fmt: skip
    run = scenarios.federate(config, tmp_path)
    senders = [file.stem[-4:] for file in run.observations()]
    last = run.rounds()[-1]
    most = max(map(senders.count, senders))
    assert last["epsilon"] == pytest.approx(opacus_epsilon(2.0 / (2 * 0.5), 1, most), rel=0.02)
    assert (last["privacy_unit"], last["delta"]) == ("client", 1e-5)
    assert "per client, delta 1e-05" in scenarios.write_report(run).read_text(encoding="utf-8")


def test_example_epsilon_grows_with_dp_sgd_steps(tmp_path):
    rounds = scenarios.federate(tiny(max_examples=None, training=DP_SGD), tmp_path).rounds()
    for row in rounds:
        expected = opacus_epsilon(1.5, 100 / 360, 4 * row["round"])
        assert row["epsilon"] == pytest.approx(expected, rel=0.05)
        assert row["privacy_unit"] == "example"


def test_a_batch_larger_than_the_client_takes_every_example(tmp_path):
    config = tiny(max_examples=None, training=ALL_AT_ONCE, rounds=1)
    (row,) = scenarios.federate(config, tmp_path).rounds()
    assert row["epsilon"] == pytest.approx(opacus_epsilon(1.5, 1, 1), rel=0.02)


def test_held_out_examples_do_not_lower_the_sampling_rate(tmp_path):
    config = tiny(max_examples=None, training=DP_SGD, rounds=1, personalisation={"holdout": 0.5})
    (row,) = scenarios.federate(config, tmp_path).rounds()
    assert row["epsilon"] == pytest.approx(opacus_epsilon(1.5, 100 / 180, 2), rel=0.05)


class Terse(FedAvg):
    """Tells its clients nothing but the weights."""

    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({"arrays": arrays})
        return [Message(content, node, "train") for node in grid.get_node_ids()]


def test_noise_is_fresh_under_a_strategy_that_does_not_say_the_round(tmp_path):
    settings = {"defences": [CLIP, NOISE], "rate_decay": 0.5}
    found = trained(tmp_path / "a", strategy=Terse(), **settings)
    torch.testing.assert_close(found, trained(tmp_path / "b", **settings), rtol=0, atol=0)


def test_a_wrapper_that_expects_clients_to_clip_is_refused(tmp_path):
    strategy = DifferentialPrivacyClientSideFixedClipping(FedAvg(), 1.0, 1.0, 4)
    with pytest.raises(InputError, match="nothing would be clipped"):
        scenarios.federate(tiny(strategy=strategy), tmp_path)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defences": [NOISE]}, "unless a clip"),
        ({"defences": [NOISE, CLIP]}, "unless a clip"),
        ({"defences": [CLIP, NOISE], "model": WITH_BATCH_NORM}, "buffers travel"),
        ({"training": DP_SGD}, "max_examples"),
        ({"training": {"rule": ExtendedDPSGD()}}, "extends it"),
        ({"training": DP_SGD, "model": Centring, "batch_norm": "local"}, "the model's buffers"),
    ],
)
def test_no_epsilon_where_the_guarantee_does_not_hold(settings, reason, tmp_path):
    (row,) = scenarios.federate(tiny(rounds=1, **settings), tmp_path).rounds()
    assert row["epsilon"] is None
    assert reason in row["no_epsilon"]


def test_dp_sgd_refuses_batch_norm(tmp_path):
    with pytest.raises(InputError, match="Use GroupNorm"):
        scenarios.federate(tiny(model=WITH_BATCH_NORM, training=DP_SGD), tmp_path)


@pytest.mark.filterwarnings("ignore:The saved model")
def test_statistics_of_clients_nodes_are_not_saved_under_an_epsilon(tmp_path):
    class Normed(nn.Module):
        def __init__(self, num_features, classes):
            super().__init__()
            self.norm, self.head = nn.BatchNorm1d(num_features), nn.Linear(num_features, classes)

        def forward(self, graph):
            return self.head(self.norm(graph.x))

    settings = {"dataset": "generated-graph", "model": Normed, "batch_norm": "local"}
    run = scenarios.federate(tiny(defences=[CLIP, NOISE], **settings), tmp_path / "a")
    assert run.rounds()[-1]["epsilon"] > 0
    assert not weights_of(run)["norm.running_mean"].any()
    assert not load_file(run.path / "checkpoint/server.safetensors")[
        "weights/norm.running_mean"
    ].any()
    page = scenarios.write_report(run).read_text(encoding="utf-8")
    assert "initial running statistics" in page
    assert trained(tmp_path / "b", **settings)["norm.running_mean"].any()


def test_the_report_names_the_relation_and_each_file_outside_the_epsilon(tmp_path):
    config = tiny(max_examples=None, training=DP_SGD, rounds=1, capture={"rounds": [1]})
    run = scenarios.federate(config, tmp_path)
    assert run.rounds()[0]["privacy_relation"] == "zero-out"
    page = scenarios.write_report(run).read_text(encoding="utf-8")
    assert "replacing one example" in page
    covered = {"model.safetensors", "observations", "rounds.jsonl", "report.html", ".lock"}
    for name in {path.name for path in tmp_path.iterdir()} - covered:
        assert name in page.partition("It does not cover")[2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_clipping_holds_in_sixteen_bits(dtype):
    for size in (1, 3, 1000):
        update = {"w": (300 * torch.randn(size)).to(dtype)}
        assert 0.29 < through([CLIP | {"norm": 0.3}], update)["w"].double().norm() <= 0.3


@pytest.mark.parametrize("value", [0.7 + 0.4j, 3])
@pytest.mark.parametrize("defence", [CLIP, NOISE])
def test_what_noise_cannot_cover_is_refused_by_name(defence, value):
    with pytest.raises(InputError, match="'w' is"):
        through([defence], {"w": torch.tensor([value])})


def test_a_secret_seed_fills_the_generators_whole_state():
    seed = secret_seed()
    generator = torch_stream(seed, "noise")
    words = generator.get_state().numpy().view(np.uint64)[3:627]
    reference = np.random.MT19937()
    reference.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    drawn = torch.randint(2**16, (50,), generator=generator)
    assert drawn.tolist() == (reference.random_raw(50) % 2**16).tolist()
    narrow = torch.Generator().manual_seed(generator.initial_seed())
    assert drawn.tolist() != torch.randint(2**16, (50,), generator=narrow).tolist()
    for other in (seed + 2**32, seed + 2**200):
        assert not torch.randint(2**16, (50,), generator=torch_stream(other, "noise")).equal(drawn)
