"""Probes and answers to crafted weights: what they hold, and that they change nothing."""

import random

import numpy as np
import pytest
import torch
from captured import GRAPH, MLP, assert_close, capturing, names, saved, sgd_by_hand
from federations import TOP_K_WITH_FEEDBACK, WITH_BATCH_NORM, tiny
from scipy.sparse.csgraph import connected_components
from torch import nn

import scenarios
from harness import InputError
from harness.federation.client import Client
from harness.federation.federation import Federation
from harness.modalities.graphs.examples import GraphExamples
from harness.modalities.graphs.neighbourhoods import adjacency_of

ONE_STEP = {"training": {"batch_size": None}}
PROBES = {"probes": [2, "all"]}
CRAFTED = PROBES | {"server": "crafted"}
DP_SGD = {"rule": {"name": "dp-sgd", "epsilon": 4}, "batch_size": 64}
UNTOUCHED = {
    "residuals": (CRAFTED, TOP_K_WITH_FEEDBACK | {"defences": ["clip", "noise"]}),
    "vectorised": (CRAFTED | {"sum": True}, {"engine": "vectorised"}),
    "scaffold": (CRAFTED, {"strategy": "scaffold", "augment": ["flip"]}),
    "optimizer": (PROBES, {"keep_optimizer_state": True, "training": {"optimizer": "adam"}}),
    "statistics": (PROBES, {"model": WITH_BATCH_NORM, "batch_norm": "local"}),
    "dp-sgd": ({"probes": [1]}, {"training": DP_SGD, "max_examples": None}),
    "central": (CRAFTED, {"privacy": {"noise_multiplier": 1}}),
}


def everything_else(run):
    """Every file but the settings and the side messages."""
    files = (file for file in run.path.rglob("*.*") if file.suffix in (".safetensors", ".jsonl"))
    real = (file for file in files if "probe" not in file.name and "crafted" not in file.name)
    return {file.relative_to(run.path): file.read_bytes() for file in real}


def side_files(run):
    files = (run.path / "observations").glob("*-probe-*")
    return {file.name: file.read_bytes() for file in files}


@pytest.mark.parametrize("case", UNTOUCHED)
def test_they_change_no_byte_of_a_run(case, tmp_path):
    side, settings = UNTOUCHED[case]
    real = {"rounds": [1, 2], "count": 2, "sum": side.get("sum", False)}
    settings = settings | {"rounds": 2, "clients": 20, "clients_per_round": 4}
    plain = capturing(tmp_path / "plain", real, **settings)
    probed = capturing(tmp_path / "probed", real | side, **settings)
    assert len(names(probed)) >= 2 * len(names(plain))
    assert everything_else(probed) == everything_else(plain)


def test_a_resume_repeats_them(tmp_path):
    capture = {"rounds": [1, 2], **CRAFTED}
    config = tiny(model=MLP, capture=capture, defences=["noise"], **TOP_K_WITH_FEEDBACK)
    whole = scenarios.federate(config, tmp_path / "whole")
    scenarios.federate(config, tmp_path / "broken", callback=lambda line: True)
    resumed = scenarios.federate(config, tmp_path / "broken", resume=True)
    assert len(side_files(whole)) == 8
    assert side_files(resumed) == side_files(whole)
    assert everything_else(resumed) == everything_else(whole)


class Jitter(nn.Module):
    def forward(self, x):
        return x + random.random() + np.random.rand()  # noqa: NPY002


def test_they_leave_the_global_generators_to_real_clients(tmp_path):
    def run(folder, capture):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        model = nn.Sequential(nn.Flatten(), Jitter(), nn.Linear(64, 10))
        torch.nn.init.zeros_(model[2].weight)
        torch.nn.init.zeros_(model[2].bias)
        return capturing(tmp_path / folder, capture, model=model).rounds()

    assert run("probed", PROBES) == run("plain", {})


def test_a_probe_is_a_step_on_that_many_of_the_clients_own_examples(tmp_path):
    settings = ONE_STEP | {"rounds": 2, "personalisation": {}}
    run = capturing(tmp_path, {"clients": [2], "probes": ["all", 32, 1]}, **settings)
    own = Federation(tiny(model=MLP, **settings)).split(2)[0].pixels().flatten(1)
    real, _ = saved(run, "client-0002")
    assert not real.probe
    for name, count in {"0001": 1, "0032": 32, "all": len(own)}.items():
        probe, truth = saved(run, f"client-0002-probe-{name}")
        assert (probe.probe, probe.crafted, probe.inputs.count) == (True, False, count)
        is_same = (truth["inputs"].flatten(1)[:, None] == own).all(2)
        assert is_same.any(1).all()
        assert is_same.any(0).sum() == count
        torch.testing.assert_close(probe.model.state_dict(), real.model.state_dict())
        assert_close(probe.update, sgd_by_hand(probe, truth))


def test_a_probe_is_compressed_and_holds_no_residual_or_momentum(tmp_path):
    momentum = {"keep_optimizer_state": True, "training": {"optimizer": {"sgd_momentum": 0.9}}}
    run = capturing(tmp_path, {"probes": [4]}, rounds=2, **TOP_K_WITH_FEEDBACK, **momentum)
    probe, truth = saved(run, "client-0000-probe-0004")
    sent = {name: t * (probe.update[name] != 0) for name, t in sgd_by_hand(probe, truth).items()}
    assert_close(probe.update, sent)
    assert 0 < probe.update[next(iter(sent))].count_nonzero() < 0.2 * 64 * 32
    assert (len(probe.caveats), len(saved(run, "client-0000")[0].caveats)) == (0, 2)


def test_each_message_has_noise_of_its_own(tmp_path):
    run = capturing(
        tmp_path, {"count": 2, "probes": [1, 2]}, defences=[{"name": "noise", "std": 9}]
    )
    noises = [
        torch.cat([t.flatten() for t in saved(run, n)[0].update.values()]) for n in names(run)
    ]
    assert (torch.stack(noises).corrcoef() - torch.eye(6)).abs().max() < 0.1


def test_a_probe_under_dp_sgd_has_the_runs_noise_over_its_own_size(tmp_path):
    run = capturing(tmp_path, {"probes": [1, 4]}, training=DP_SGD, max_examples=None)
    rule = saved(run, "client-0000")[0].training.rule
    for size in (1, 4):
        probe, _ = saved(run, f"client-0000-probe-{size:04}")
        spread = torch.cat([tensor.flatten() for tensor in probe.update.values()]).std()
        assert probe.training.rule == rule
        assert spread == pytest.approx(0.1 * rule.noise_multiplier * rule.clip / size, rel=0.05)


def test_a_graphs_probe_is_connected_and_counts_nodes(tmp_path):
    run = capturing(tmp_path, {"probes": [1, 8]}, **GRAPH)
    _, whole = saved(run, "client-0000")
    for size in (1, 8):
        probe, truth = saved(run, f"client-0000-probe-{size:04}")
        assert len(truth["inputs"]) == size
        assert connected_components(adjacency_of(truth["edge_index"], size))[0] == 1
        assert (truth["inputs"][:, None] == whole["inputs"]).all(2).any(1).all()
        graph = GraphExamples.of(truth["inputs"], truth["edge_index"], truth["labels"])
        assert_close(probe.replay(graph), probe.update)


def test_a_graphs_largest_sample_lies_around_a_labelled_node():
    edges, labels = (
        torch.tensor([[0, 1, 3], [1, 2, 4]]),
        torch.tensor([-100, -100, -100, 1, -100, 0]),
    )
    graph = GraphExamples.of(torch.eye(6), edges, labels)
    assert graph.largest_sample() == 2
    for seed in range(5):
        assert torch.equal(graph.sample(2, np.random.default_rng(seed)).features, torch.eye(6)[3:5])


SIZES = {"partition": [list(range(4)), list(range(4, 20)), list(range(20, 40))], "clients": 3}


def test_a_client_that_holds_too_few_makes_no_probe_and_the_run_says_so(tmp_path):
    with pytest.warns(UserWarning, match="probe of 16 is left out .* client 0 in round 1"):
        run = capturing(tmp_path, {"count": 3, "probes": [16], "only_probes": True}, **SIZES)
    assert names(run) == ["client-0001-probe-0016", "client-0002-probe-0016"]
    assert "client 0" in run.provenance()["capture_notes"][0]


def test_a_probe_that_a_defence_cannot_act_on_is_noted(tmp_path):
    with pytest.warns(UserWarning, match="probe of 1: The defence 'mixup' does nothing"):
        run = capturing(tmp_path, {"probes": [1, 4]}, defences=["mixup"])
    assert len(run.provenance()["capture_notes"]) == 1


def test_a_probe_of_all_does_not_repeat_the_real_message(tmp_path):
    with pytest.warns(UserWarning, match="would repeat the real message: client 0"):
        run = capturing(tmp_path, {"count": 2, "probes": ["all"]}, **SIZES)
    assert names(run) == ["client-0000", "client-0001", "client-0001-probe-all"]


@pytest.mark.filterwarnings("ignore:The probe of 16")
def test_probes_are_summed(tmp_path):
    run = capturing(tmp_path, {"sum": True, "probes": [2, 16, "all"]}, **SIZES, **ONE_STEP)
    assert names(run) == ["sum", "sum-probe-0002", "sum-probe-0016", "sum-probe-all"]
    for name, clients in {"0002": (2, 2, 2), "0016": (16, 16), "all": (4, 16, 20)}.items():
        total, truth = saved(run, f"sum-probe-{name}")
        assert (total.probe, total.clients) == (True, clients)
        assert_close(total.update, sgd_by_hand(total, truth))


@pytest.mark.parametrize("sender", ["client-0000", "sum"])
def test_clients_answer_crafted_weights_from_the_same_examples(sender, tmp_path):
    capture = {"server": "crafted", "probes": [2], "sum": sender == "sum"}
    run = capturing(tmp_path, capture, rounds=2)
    for name in (sender, f"{sender}-probe-0002"):
        (honest, same), (crafted, truth) = saved(run, name), saved(run, f"{name}-crafted")
        assert (honest.crafted, crafted.crafted, crafted.probe) == (False, True, True)
        assert torch.equal(truth["inputs"], same["inputs"])
        bins = next(crafted.model.parameters())
        assert torch.linalg.matrix_rank(bins) == 1
        assert_close(crafted.update, sgd_by_hand(crafted, truth))


def test_a_side_message_that_fails_is_named_and_the_run_goes_on(tmp_path, monkeypatch):
    train = Client._train_on
    monkeypatch.setattr(
        Client,
        "_train_on",
        lambda own, held, *rest: train(own, held, *rest) if len(held) > 1 else 1 / 0,
    )
    with pytest.warns(UserWarning, match="client-0000-probe-0001 is left out: ZeroDivision"):
        run = capturing(tmp_path, {"probes": [1, 2]})
    assert names(run) == ["client-0000", "client-0000-probe-0002"]
    assert not run.rounds()[0]["failures"]


FLAT_NORM = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(64), nn.Linear(64, 10))


@pytest.mark.parametrize(
    ("capture", "settings", "cause"),
    [
        ({"probes": [0]}, {}, 'capture.probes: .* or "all", not 0'),
        ({"probes": [True]}, {}, "capture.probes: .* not True"),
        ({"probes": [21], "count": 3}, SIZES, "capture.probes: .* one of 20"),
        ({"probes": [17], "sum": True}, SIZES, "capture.probes: too few"),
        ({"probes": [1, 8]}, {"model": FLAT_NORM}, "capture.probes: .* at least 2"),
        ({"only_probes": True}, {}, "capture.only_probes"),
        ({"server": "crafted"}, {"model": FLAT_NORM}, "capture.server"),
        ({"server": "crafted"}, GRAPH, "capture.server"),
        ({"server": "crafted"}, {"strategy": "fedper"}, "capture.server: .* keep to themselves"),
    ],
)
def test_what_cannot_work_is_refused_before_any_write(capture, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        capturing(tmp_path / "run", capture, **settings)
    assert not (tmp_path / "run").exists()
