"""`capture.sum`, against the clients' own messages and the step that the server takes."""

from dataclasses import replace

import pytest
import torch
from captured import GRAPH, MLP, assert_close, capturing, names, saved, sgd_by_hand
from federations import TOP_K_WITH_FEEDBACK, tiny, weights_of
from sklearn import datasets

import scenarios
from harness import Channel, Defence, FederationConfig, InputError, Observation
from harness.channel.messages import joined
from harness.federation.client import Client
from harness.modalities.graphs.examples import GraphExamples
from harness.observation.message import LACKS_STATE
from harness.observation.sums import COMPRESSED
from scenarios.runs.captures import load_question

UNEQUAL = {"partition": {"name": "dirichlet", "alpha": 0.5}, "max_examples": None}
SETTINGS = {
    "unequal clients": UNEQUAL | {"training": {"batch_size": 128}},
    "top-k": TOP_K_WITH_FEEDBACK | {"rounds": 2},
    "noise": {"defences": ["clip", "noise"]},
    "dp-sgd": {"training": {"rule": "dp-sgd"}},
    "scaffold": {"strategy": "scaffold", "rounds": 2},
    "local weights": {"strategy": "fedper", "rounds": 2},
    "vectorised": {"engine": "vectorised"},
    "table": {"dataset": datasets.load_wine(as_frame=True).frame},
}


@pytest.mark.filterwarnings("ignore:Clients keep some weights")
@pytest.mark.parametrize("case", SETTINGS)
def test_it_is_the_weighted_mean_of_messages_that_are_not_saved(case, tmp_path):
    capture = {"clients": [0, 2, 3], "grants": ["labels"]}
    apart = capturing(tmp_path / "apart", capture, **SETTINGS[case])
    run = capturing(tmp_path / "sum", capture | {"sum": True}, **SETTINGS[case])
    assert names(run) == ["sum"]
    total, truth = saved(run, "sum")
    each, truths = zip(*(saved(apart, name) for name in names(apart)), strict=True)
    counts = [len(own["labels"]) for own in truths]
    sent = [joined(one.update, one.extras) for one in each]
    mean = {
        name: sum(n * own[name] for n, own in zip(counts, sent, strict=True)) / sum(counts)
        for name in sent[0]
    }
    assert_close(joined(total.update, total.extras), mean)
    assert (total.clients, total.inputs.count) == (tuple(counts), sum(counts))
    assert torch.equal(truth["inputs"], torch.cat([own["inputs"] for own in truths]))
    assert torch.equal(total.labels, torch.cat([own["labels"] for own in truths]))
    assert (COMPRESSED in total.caveats) == (case == "top-k")
    assert (LACKS_STATE in total.caveats) == (case == "scaffold")
    assert not (total.algorithm_state)
    assert not (total.probe)
    assert run.rounds() == apart.rounds()


def test_with_no_count_it_is_the_whole_round_and_so_the_servers_step(tmp_path):
    run = capturing(tmp_path, {"sum": True}, clients_per_round=3)
    total, truth = saved(run, "sum")
    final = weights_of(run)
    assert total.clients == (8, 8, 8)
    assert_close(total.update, {n: w - final[n] for n, w in total.model.state_dict().items()})
    assert_close(total.update, sgd_by_hand(total, truth))
    stored = FederationConfig(**run.settings | {"rounds": 2})
    assert stored.capture.takes_whole_round
    assert len(scenarios.federate(stored, tmp_path, resume=True).rounds()) == 2


def test_a_sum_of_graphs_is_the_step_on_their_disjoint_union(tmp_path):
    run = capturing(tmp_path, {"sum": True, "grants": ["labels"]}, **GRAPH)
    total, truth = saved(run, "sum")
    union = GraphExamples.of(truth["inputs"], truth["edge_index"], truth["labels"])
    assert (len(total.clients), sum(total.clients), len(truth["inputs"])) == (3, len(union), 90)
    assert torch.equal(total.labels, truth["labels"])
    assert_close(total.replay(union), total.update)


@pytest.mark.parametrize("settings", [{}, GRAPH], ids=["images", "graph"])
@pytest.mark.parametrize("name", ["sum", "sum-probe-0012"])
def test_the_members_of_a_sum_come_from_all_its_clients(settings, name, tmp_path):
    run = capturing(tmp_path, {"count": 2, "sum": True, "probes": [12]}, **settings)
    _, truth = saved(run, name)
    candidates = load_question(run, f"round-0001-{name}")["candidates/inputs"].flatten(1)
    candidates = candidates / 255 if candidates.dtype == torch.uint8 else candidates
    is_same = (candidates[:, None] == truth["inputs"].flatten(1)).all(2)
    assert torch.equal(is_same.any(1), truth["membership/is_member"])
    assert all(half.any() for half in is_same.chunk(2, dim=1))


@pytest.mark.parametrize("failing", [1, 3])
def test_failed_clients_are_left_out_and_one_alone_is_never_saved(failing, tmp_path, monkeypatch):
    train = Client._train
    monkeypatch.setattr(
        Client,
        "_train",
        lambda own, call, s: train(own, call, s) if call.client >= failing else 1 / 0,
    )
    if failing == 1:
        total, truth = saved(capturing(tmp_path, {"sum": True}), "sum")
        assert total.clients == (8, 8, 8)
        assert_close(total.update, sgd_by_hand(total, truth))
    else:
        with pytest.warns(UserWarning, match="round-0001-sum is left out"):
            assert not names(capturing(tmp_path, {"sum": True}))


class Reversed(Defence):
    def apply(self, update, generator):
        return self.decode_update(update)

    def decode_update(self, update):
        return {name: tensor.flip(0) for name, tensor in update.items()}


class Cubed(Defence):
    def apply(self, update, generator):
        return {name: t.sign() * t.abs() ** (1 / 3) for name, t in update.items()}

    def decode_update(self, update):
        return {name: tensor**3 for name, tensor in update.items()}


def test_a_linear_decoding_is_applied_once_to_the_sum(tmp_path):
    run = capturing(tmp_path, {"count": 2})
    plain = [saved(run, name)[0] for name in names(run)]
    channel = Channel(defences=[Reversed()])
    encoded = [
        replace(
            Observation.from_gradient(one.model, one.update, one.inputs, channel=channel),
            training=one.training,
        )
        for one in plain
    ]
    assert_close(Observation.from_sum(encoded).update, Observation.from_sum(plain).update)


@pytest.mark.parametrize(
    ("capture", "settings", "cause"),
    [
        ({"count": 1}, {}, "capture.count: a sum needs at least 2"),
        ({"clients": [1, 1]}, {}, "capture.sum: a sum needs at least 2"),
        ({}, {"clients_per_round": 1}, "capture.sum: a sum needs at least 2"),
        ({"rounds": []}, {}, "capture.rounds"),
        ({"grants": ["statistics"]}, {}, "capture.grants: a sum shows no"),
        ({}, {"defences": [Cubed()]}, "capture.sum: .*'Cubed'.* not linear"),
    ],
)
def test_what_cannot_be_summed_is_refused_before_any_write(capture, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        capturing(tmp_path / "run", {"sum": True} | capture, **settings)
    assert not (tmp_path / "run").exists()


def test_the_new_settings_are_stored_only_when_used():
    stored = tiny(model=MLP, capture={"rounds": [1]}).model_dump(mode="json")["capture"]
    assert stored == {"rounds": [1], "clients": None, "count": 1, "grants": []}
