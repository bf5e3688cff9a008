"""A federation on the device, beside the same on the CPU."""

import pytest
import torch
from captured import GRAPH, MLP
from federations import TOP_K_WITH_FEEDBACK, WITH_BATCH_NORM, tiny, trained, weights_of
from torch import nn

import scenarios

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning:opacus")

DP_SGD = {"rule": {"name": "dp-sgd", "noise_multiplier": 0.5}}
ADAM = {"optimizer": {"optimizer": "adam", "learning_rate": 1e-3, "adam_epsilon": 1e-3}}
SETTINGS = {
    "one by one": {"engine": "sequential", "augment": ["flip", "crop"]},
    "vectorised": {"engine": "vectorised"},
    "batch norm": {"model": WITH_BATCH_NORM, "strategy": "fedbn"},
    "adam": {"training": ADAM, "keep_optimizer_state": True},
    "top-k": TOP_K_WITH_FEEDBACK,
    "quantize": {"compressor": "quantize", "downlink": "cast"},
    "defences": {"defences": ["mixup", "soteria", "clip", "noise"], "compressor": "lowrank"},
    "dp-sgd": {"training": DP_SGD},
    "dp-sgd by factors": {"training": DP_SGD, "model": {"name": "mlp", "widths": [256]}},
    "central privacy": {"privacy": {"noise_multiplier": 0.1, "clip": 0.3}, "model": MLP},
    "scaffold": {"strategy": "scaffold"},
    "per-fedavg": {"strategy": "per-fedavg", "aggregator": "fedavgm"},
    "ditto": {"strategy": "ditto", "aggregator": "fedmedian", "byzantine": "label-flip"},
    "nodes": GRAPH | {"model": GRAPH["model"] | {"feature_dropout": 0}},
}


def assert_alike(run, reference):
    torch.testing.assert_close(weights_of(run), weights_of(reference), rtol=1e-3, atol=1e-3)
    for own, expected in zip(run.rounds(), reference.rounds(), strict=True):
        assert own["loss"] == pytest.approx(expected["loss"], rel=1e-3)
        assert own["failures"] == expected["failures"]


@pytest.mark.filterwarnings("error:Clients run one by one")
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_it_gives_what_the_cpu_gives(settings, on_device, tmp_path):
    with on_device() as device:
        run = scenarios.federate(tiny(**settings, device=device), tmp_path / "device")
    assert run.provenance()["device"] == device
    assert_alike(run, scenarios.federate(tiny(**settings), tmp_path / "cpu"))


def test_it_resumes_exactly_there_and_closely_on_the_cpu(on_device, tmp_path):
    settings = SETTINGS["adam"] | {"strategy": "fedper", "model": WITH_BATCH_NORM}
    with on_device() as device:
        whole = scenarios.federate(tiny(**settings, device=device), tmp_path / "whole")
        for folder in ("stays", "moves"):
            trained(tmp_path / folder, **settings, rounds=1, device=device)
        stays = scenarios.federate(tiny(**settings, device=device), tmp_path / "stays", resume=True)
    torch.testing.assert_close(weights_of(stays), weights_of(whole), rtol=0, atol=0)
    moves = scenarios.federate(tiny(**settings), tmp_path / "moves", resume=True)
    assert moves.provenance()["resumed_with"]["device"] == "cpu"
    assert_alike(moves, whole)


def with_dropout():
    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(64, 10))


def test_dropout_there_follows_the_seed_alone(on_device, tmp_path):
    found = []
    with on_device() as device:
        for outside in (1, 2):
            torch.manual_seed(outside)
            found.append(trained(tmp_path / str(outside), model=with_dropout, device=device))
    torch.testing.assert_close(*found, rtol=0, atol=0)
