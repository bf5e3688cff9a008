"""The membership trial of a captured message."""

from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from harness import FederationConfig
from harness.core.storage import under_prefix
from harness.federation.candidates import membership_trial
from harness.federation.federation import Federation


def trial_of(**settings):
    federation = Federation(FederationConfig(**{"clients": 4, "model": "mlp"} | settings))
    members = federation.draw(0, 1)
    return federation, members, membership_trial(federation, [0], members, 1)


def parts(trial):
    shown = under_prefix("question", trial)
    candidates = under_prefix("candidates", shown)
    return candidates, under_prefix("public", shown), trial["membership/is_member"]


def rows(tensor):
    return [row.numpy().tobytes() for row in tensor.float()]


def assert_matched(labels, is_member):
    ratio = int((~is_member).sum()) / int(is_member.sum())
    inside, outside = (Counter(rows(labels[side])) for side in (is_member, ~is_member))
    assert outside == {label: ratio * count for label, count in inside.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_examples": 8},
        {"partition": {"name": "dirichlet", "alpha": 0.2}},
        {"clients": 1, "max_examples": 40},
    ],
)
def test_non_members_match_the_labels_and_are_outside_the_message(settings):
    federation, members, trial = trial_of(**settings)
    candidates, public, is_member = parts(trial)
    assert_matched(candidates["labels"], is_member)
    asked, sent = rows(candidates["inputs"]), set(rows(members.pixels()))
    assert [row in sent for row in asked] == is_member.tolist()
    assert len(set(asked)) == len(asked)
    assert set(asked) <= set(rows(federation.data.train.pixels()))
    assert set(asked).isdisjoint(rows(public["inputs"]))
    assert 0.3 < roc_auc_score(is_member, np.arange(len(asked))) < 0.7
    again = trial_of(**settings)[2]
    assert all(torch.equal(tensor, again[name]) for name, tensor in trial.items())


@pytest.mark.parametrize(
    "settings",
    [
        {"max_examples": 4},
        {"clients": 1},
        {"byzantine": {"name": "label-flip", "fraction": 1.0}},
    ],
)
def test_there_is_none_without_enough_members_and_their_equals(settings):
    assert trial_of(**settings)[2] == {}


def test_the_members_of_a_sum_come_from_all_of_its_clients():
    federation = trial_of(max_examples=30)[0]
    drawn = [federation.draw(client, 1) for client in (1, 3)]
    members = drawn[0].joined(drawn)
    candidates, _, is_member = parts(membership_trial(federation, [1, 3], members, 1))
    assert_matched(candidates["labels"], is_member)
    assert set(rows(candidates["inputs"][is_member])) == set(rows(members.pixels()))
    assert set(rows(candidates["inputs"][~is_member])).isdisjoint(rows(members.pixels()))


def test_held_out_examples_are_no_candidates():
    federation, _, trial = trial_of(personalisation={"holdout": 0.5})
    held_out = torch.cat([federation.split(client)[1].pixels() for client in range(4)])
    assert set(rows(parts(trial)[0]["inputs"])).isdisjoint(rows(held_out))


def test_augmentation_does_not_mark_the_members():
    candidates, _, is_member = parts(trial_of(augment=[{"name": "crop", "padding": 2}])[2])
    brightness = candidates["inputs"].flatten(1).sum(1)
    assert roc_auc_score(is_member, brightness) == pytest.approx(0.5, abs=0.06)


def test_repeated_rows_are_asked_about_once_and_never_if_public():
    x = np.random.default_rng(0).integers(0, 6, (2000, 4)).astype(float)
    _, members, trial = trial_of(dataset=(x, x[:, 0] > 2))
    candidates, public, is_member = parts(trial)
    asked, sent = rows(candidates["inputs"]), set(rows(members.rows))
    assert [row in sent for row in asked] == is_member.tolist()
    assert len(set(asked) - set(rows(public["inputs"]))) == len(asked)


def test_real_targets_are_matched_closely_for_a_client_of_large_ones():
    x = np.random.default_rng(0).normal(size=(3000, 3))
    config = FederationConfig(dataset=(x, x[:, 0]), task="regression", clients=4)
    federation = Federation(config)
    own = federation.draw(0, 1)
    members = own.subset(own.labels.flatten().argsort()[-100:])
    candidates, _, is_member = parts(membership_trial(federation, [0], members, 1))
    assert is_member.sum() > 80
    assert roc_auc_score(is_member, candidates["labels"]) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("nodes", [None, 200])
def test_a_graph_asks_about_nodes_and_about_edges_beside_pairs_that_look_alike(nodes):
    dataset = {"name": "generated-graph", "size": 1400, "labels": "all"}
    federation, members, trial = trial_of(dataset=dataset, model="gat", partition="metis")
    if nodes:
        members = members.sample(nodes, np.random.default_rng(0))
        trial = membership_trial(federation, [0], members, 1)
    candidates, public, is_member = parts(trial)
    assert_matched(candidates["labels"], is_member)
    node = {row: at for at, row in enumerate(rows(members.features))}
    asked = rows(candidates["inputs"])
    assert [row in node for row in asked] == is_member.tolist()
    assert set(asked).isdisjoint(rows(public["inputs"]))

    pairs, is_edge = trial["membership/pairs"], trial["membership/is_edge"]
    edges = set(map(tuple, members.edge_index.T.tolist()))
    assert [(node[asked[u]], node[asked[v]]) in edges for u, v in pairs] == is_edge.tolist()
    similarity = torch.cosine_similarity(*candidates["inputs"][pairs.T])
    assert roc_auc_score(is_edge, similarity) == pytest.approx(0.5, abs=0.04)
    assert roc_auc_score(is_edge, torch.eq(*candidates["labels"][pairs.T])) == 0.5


def test_data_that_fails_in_a_trial_only_warns(monkeypatch):
    federation, members, _ = trial_of(max_examples=4)
    monkeypatch.setattr(type(federation.data), "candidate_pool", lambda _: 1 / 0)
    with pytest.warns(UserWarning, match="no membership trial. ZeroDivisionError"):
        assert membership_trial(federation, [0], members, 1) == {}
