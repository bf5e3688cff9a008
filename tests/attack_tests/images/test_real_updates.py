import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from victims import gain, gradient_victim, score, small_cnn, training_victim

from attacks.attack import ATTACKS, Budget
from attacks.images.errors import errors_under
from attacks.images.matching.guess import Targets
from attacks.images.matching.metric import Metric
from attacks.images.matching.priors import balancing_weights
from attacks.images.matching.problem import Problem
from attacks.images.matching.simulation import Simulation, cosine_distance, squared_distance
from attacks.replay import Replay, approximations
from attacks.steps import surrogate_model
from harness import Channel, InputError, LocalTraining, Observation, OptimizerConfig, RunError


def run(observation, name="matching", **settings):
    return ATTACKS.build(name, **settings).run(observation, Budget(None), 0)


def training(optimizer="sgd", rate=0.02, batch_size=2, **settings):
    config = OptimizerConfig(optimizer=optimizer, learning_rate=rate)
    return LocalTraining(optimizer=config, batch_size=batch_size, **settings)


def assert_no_distance(
    observation, images, targets, route="replay", kind=Targets.LABELS, **options
):
    options = {"statistics": "granted"} | options
    simulation = Simulation(Problem(observation), route, kind, **options)
    update, statistics = simulation(simulation.start(images, targets))
    assert cosine_distance(update, simulation.target) < 1e-7
    assert squared_distance(update, simulation.target) < 1e-7
    wanted = simulation.statistics.target if simulation.statistics else {}
    residuals = Metric(simulation.target, wanted, len(images), {}).residuals(update, statistics)
    assert max(residual.square().mean() for residual in residuals) < 1e-7
    return statistics


CLIENTS = {
    "steps": training(),
    "epochs": training(epochs=2, batch_size=3),
    "fedprox": training(proximal_mu=2.0),
    "per-fedavg": training(rule="per-fedavg"),
    "first-order": training(rule={"name": "per-fedavg", "first_order": True}),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_the_true_data_has_no_distance_after_local_steps(client):
    assert_no_distance(*training_victim(small_cnn(), 4, CLIENTS[client]))


def test_the_true_data_has_no_distance_from_a_gradient():
    observation, images, labels = gradient_victim(small_cnn(norm=True), 3)
    assert_no_distance(observation, images, labels)
    outputs = observation.model(observation.inputs.normalise(images))
    errors = errors_under(observation.loss_fn, outputs, labels)
    assert_no_distance(observation, images, errors, kind=Targets.OUTPUT_GRADIENTS, lean=True)


@pytest.mark.parametrize("client", ["steps", "epochs", "per-fedavg"])
def test_local_steps_are_inverted(client):
    observation, images, labels = training_victim(small_cnn(), 3, CLIENTS[client])
    found = run(observation, iterations=100)
    assert gain(found, images) > (2 if client == "per-fedavg" else 8)
    if client == "per-fedavg":  # The label of the last step's lone example may be missed.
        assert found.labels[:2].equal(labels[:2])
    else:
        assert set(found.labels.tolist()) == set(labels.tolist())
    assert not found.details["approximate"]


def test_labels_are_put_back_in_their_steps():
    observation, _, labels = training_victim(small_cnn(), 3, training(rate=0.05, batch_size=1))
    assert labels.tolist() == [3, 2, 1]
    assert run(observation, iterations=100).labels.tolist() == [3, 2, 1]


def test_an_adam_client_is_inverted():
    observation, images, _ = training_victim(small_cnn(), 2, training("adam", 1e-3, batch_size=1))
    found = run(observation, iterations=100)
    assert found.details["route"] == "replay"
    assert gain(found, images) > 3


def test_the_labels_of_examples_that_only_adapt_are_found():
    labels = torch.tensor([2, 2, 0, 1])
    client = training(batch_size=4, rule="per-fedavg")
    found = run(training_victim(small_cnn(), 4, client, labels)[0], iterations=100)
    assert found.labels[:2].tolist() == [2, 2]
    assert set(found.labels[2:].tolist()) == {0, 1}


def test_the_prior_is_balanced_for_each_image():
    fit = torch.randn(2, 3, 8, 8) * torch.tensor([1, 1e-3]).view(2, 1, 1, 1)
    prior = torch.randn(2, 3, 8, 8)
    weighted = balancing_weights(fit, prior, 0.4) * prior
    torch.testing.assert_close(weighted.flatten(1).norm(dim=1), 0.4 * fit.flatten(1).norm(dim=1))


@pytest.mark.parametrize("name", ["matching", "sme"])
def test_hundreds_of_steps_take_the_surrogate(name):
    client = training(rate=5e-4, batch_size=1, epochs=100)
    observation, images, _ = training_victim(small_cnn(), 2, client)
    found = run(observation, name, iterations=120)
    assert found.details["route"] == "surrogate"
    assert found.details["approximate"]
    assert score(found, images) > 24


@pytest.mark.parametrize("momentum", [0.1, None])
def test_granted_statistics_are_replayed(momentum):
    model = small_cnn(norm=True).train()
    model[1].momentum = momentum
    victim = training_victim(model, 4, training(), statistics=True)
    assert set(assert_no_distance(*victim)) == {"1.running_mean", "1.running_var"}


@pytest.mark.parametrize("granted", [False, True])
def test_train_mode_batch_norm_uses_statistics_only_if_granted(granted):
    model = small_cnn(norm=True).train()
    observation, images, _ = training_victim(model, 2, training(), statistics=granted)
    found = run(observation, iterations=100)
    assert found.details["statistics"] == granted
    assert run(observation, "see-through", iterations=2).details["statistics"] == granted
    assert gain(found, images) > (12 if granted else 7)
    if not granted:
        assert observation.statistics is None
        assert not observation.model[1].running_mean.any()


def test_an_update_paired_with_another_rounds_weights_is_refused():
    observation, _, _ = training_victim(small_cnn(), 2, training())
    with pytest.raises(InputError, match="another round"):
        replace(observation, model=small_cnn())


def test_the_sum_of_clients_is_saved_replayed_and_inverted(tmp_path):
    model, channel = small_cnn(), Channel(defences=[{"name": "clip", "norm": 0.05}])
    victims = [
        training_victim(model, len(own), training(batch_size=1), torch.tensor(own), channel=channel)
        for own in ([2, 0], [1])
    ]
    observations, images, labels = zip(*victims, strict=True)
    Observation.from_sum(observations).save(tmp_path / "sum.safetensors")
    total = Observation.load(tmp_path / "sum.safetensors", model=model)
    assert (total.clients, total.inputs.count) == ((2, 1), 3)
    assert_no_distance(total, torch.cat(images), torch.cat(labels))
    assert score(run(total, iterations=100), torch.cat(images)) > 22


def test_only_like_clients_are_summed():
    model = small_cnn()
    one, other = (gradient_victim(own, 1)[0] for own in (model, small_cnn()))
    with pytest.raises(InputError, match="differ in their weights"):
        Observation.from_sum([one, other])
    with pytest.raises(InputError, match="differ in their training"):
        Observation.from_sum([one, training_victim(model, 1, training())[0]])
    with pytest.raises(InputError, match="at least one"):
        Observation.from_sum([])
    with pytest.raises(InputError, match="hold 2 images, not 1"):
        replace(one, clients=(1, 1))


def test_inexact_replays_say_why():
    dropping = nn.Sequential(*small_cnn()[:-1], nn.Dropout(0.2), nn.Linear(512, 4)).train()
    details = run(gradient_victim(dropping, 1)[0], iterations=2).details
    assert details["approximate"]
    assert "dropout" in details["approximations"][0]
    private, _, _ = training_victim(small_cnn(), 2, training(rule="dp-sgd"))
    assert "dp-sgd" in run(private, iterations=2).details["approximations"][0]
    assert "8-bit" in approximations(replace(private, training=training("adamw_8bit")))[0]


class Dropping(nn.Module):
    def __init__(self, attribute):
        super().__init__()
        setattr(self, attribute, 0.2)

    def forward(self, values):
        return nn.functional.dropout(values, 0.2, self.training)


@pytest.mark.parametrize(("attribute", "reason"), [("dropout", "masks"), ("rate", "random")])
def test_dropout_without_a_layer_is_an_approximation(attribute, reason):
    model = nn.Sequential(small_cnn(), Dropping(attribute))
    observation, generator = gradient_victim(model.train(), 1)[0], torch.get_rng_state()
    (given,) = approximations(observation)
    assert reason in given
    assert torch.equal(torch.get_rng_state(), generator)
    assert approximations(gradient_victim(model.eval(), 1)[0]) == []


def test_a_first_message_holds_no_residual():
    channel = Channel(compressor="topk", error_feedback=True)
    assert approximations(gradient_victim(small_cnn(), 1, channel=channel)[0]) == []


@pytest.mark.parametrize("name", ["1.running_mean", "0.bias"])
def test_clients_whose_fixed_tensors_differ_are_not_summed(name):
    model = small_cnn(norm=True)
    model[0].bias.requires_grad_(False)
    other = copy.deepcopy(model)
    other.state_dict()[name].add_(1)
    with pytest.raises(InputError, match="frozen weights or eval-mode statistics"):
        Observation.from_sum([gradient_victim(own, 1)[0] for own in (model, other)])


def test_one_gradient_at_the_surrogate_point_stands_for_many_steps():
    observation, images, labels = training_victim(small_cnn(), 4, training(rate=0.005, epochs=10))

    def mismatch(model):
        loss = nn.functional.cross_entropy(model(observation.inputs.normalise(images)), labels)
        weights = dict(model.named_parameters())
        gradient = dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))
        return cosine_distance(gradient, observation.update)

    assert mismatch(surrogate_model(observation)) < mismatch(observation.model) / 3


def test_a_replay_that_diverges_gives_way_to_the_surrogate(monkeypatch):
    observation, images, _ = training_victim(small_cnn(), 2, training(batch_size=1))
    replay = Replay.__call__
    monkeypatch.setattr(
        Replay, "__call__", lambda *args: {n: t * torch.nan for n, t in replay(*args).items()}
    )
    found = run(observation, iterations=60)
    assert found.details["route"] == "surrogate"
    assert found.details["restarts"][0] is None
    assert gain(found, images) > 3
    with pytest.raises(RunError, match="NaN"):
        run(observation, iterations=2, route="replay")
