"""Clients that run as one stack, against the same clients one by one."""

import logging

import pytest
import torch
from federations import WITH_BATCH_NORM, tiny, weights_of
from torch import nn

import harness
import scenarios

UNEQUAL = {"clients": 9, "partition": "dirichlet", "max_examples": None, "rounds": 1}
pytestmark = pytest.mark.filterwarnings("error:Clients run one by one")


def both(folder, **settings):
    engines = "vectorised", "sequential"
    return [scenarios.federate(tiny(engine=e, **UNEQUAL | settings), folder / e) for e in engines]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model": "cnn", "capture": {"rounds": [1]}},
        {"model": "lenet", "training": {"batch_size": None, "epochs": 2}},
        {"model": {"name": "convnet", "width": 2, "norm": "group"}, "max_examples": 20},
        {"training": {"epochs": 2, "optimizer": {"sgd_momentum": 0.5, "weight_decay": 0.1}}},
        {"training": {"optimizer": {"optimizer": "adamw", "adam_epsilon": 1e-3}}},
        {"strategy": {"name": "fedprox", "proximal_mu": 1}, "rate_decay": 0.5, "rounds": 2},
        {"task": "regression", "training": {"min_batch_size": 5}, "personalisation": {}},
        {"defences": ["clip", "noise"], "compressor": "randk", "error_feedback": True, "rounds": 2},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_engines_agree_to_rounding(settings, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "metamonkey"):
        stacked, single = both(tmp_path, **settings)
    assert "one by one" not in caplog.text
    torch.testing.assert_close(weights_of(stacked), weights_of(single), rtol=1e-4, atol=1e-5)
    for key in ("train_loss", "loss", "bytes_up"):
        assert stacked.rounds()[-1][key] == pytest.approx(single.rounds()[-1][key], rel=1e-4)


def test_a_vectorised_message_is_real_and_a_resume_is_exact(tmp_path):
    settings = UNEQUAL | {"engine": "vectorised", "capture": {"rounds": [1], "count": 9}}
    run = scenarios.federate(tiny(**settings), tmp_path / "a")
    seen = [harness.Observation.load(file) for file in run.observations()]
    assert run.rounds()[0]["bytes_up"] == sum(len(one.payload) for one in seen)
    settings["rounds"] = 3
    resumed = scenarios.federate(tiny(**settings), tmp_path / "a", resume=True)
    unbroken = scenarios.federate(tiny(**settings), tmp_path / "b")
    torch.testing.assert_close(weights_of(resumed), weights_of(unbroken), rtol=0, atol=0)


def test_a_client_that_diverges_in_a_stack_fails_alone(tmp_path):
    settings = {"byzantine": {"name": "scale", "factor": 1e300}}
    stacked, single = (run.rounds()[0] for run in both(tmp_path, **settings))
    assert len(stacked["failures"]) == 2
    assert (stacked["failures"], stacked["bytes_up"]) == (single["failures"], single["bytes_up"])


def through(change):
    class Changed(nn.Linear):
        def __init__(self):
            super().__init__(64, 10)
            self.calls = 0

        def forward(self, images):
            self.calls += 1
            return super().forward(change(self, images.flatten(1)))

    return Changed


class Weighted(harness.TASKS["classification"]):
    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets, torch.arange(1.0, 11))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": through(lambda _, x: nn.functional.dropout(x, 1e-4))}, "random numbers"),
        ({"model": through(lambda _, x: x - x.mean(0))}, "other results"),
        ({"model": through(lambda model, x: x / model.calls)}, "other results"),
        ({"model": through(lambda _, x: x if x.sum() > 0 else -x)}, "fails on a stack"),
        ({"model": WITH_BATCH_NORM}, "running statistics"),
        ({"training": {"optimizer": "adafactor"}}, "optimizer cannot"),
        ({"task": Weighted()}, "separable"),
        ({"dataset": "generated-graph", "model": "gat"}, "not rows of one tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_batched_runs_one_by_one_and_says_why(settings, reason, tmp_path):
    with pytest.warns(UserWarning, match=reason):
        stacked, single = both(tmp_path, **settings | {"max_examples": 20})
    torch.testing.assert_close(weights_of(stacked), weights_of(single), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ({}, "Clients run vectorised"),
        ({"clients_per_round": 3}, "pays from 8 clients"),
        ({"model": {"name": "mlp", "widths": [2000]}}, "does not pay at 150,010 weights"),
    ],
)
def test_the_default_engine_chooses_by_sizes(settings, line, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "metamonkey"):
        scenarios.federate(tiny(**UNEQUAL | {"max_examples": 4} | settings), tmp_path)
    assert line in caplog.text


def test_the_training_loss_is_the_mean_over_clients_and_steps(tmp_path):
    from harness.federation.federation import Federation

    settings = {"training": {"batch_size": None}}
    federation = Federation(tiny(**UNEQUAL | settings))
    batches = [federation.draw(client, 1).batch() for client in range(9)]
    losses = [nn.functional.cross_entropy(federation.new_model()(x), y).item() for x, y in batches]
    for run in both(tmp_path, **settings):
        assert run.rounds()[0]["train_loss"] == pytest.approx(sum(losses) / 9)
