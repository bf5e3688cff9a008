"""MultiKrum and Bulyan against their papers, and with too few replies."""

import pytest
import torch
from federations import tiny

import harness
import scenarios
from harness.aggregation.aggregator import Reply, ServerState


def aggregated(settings, updates, sampled=None):
    """The update that the server takes, and its caveats."""
    aggregator, sampled = harness.AGGREGATORS.resolve(settings), sampled or len(updates)
    weights = {"w": torch.ones(updates.shape[1])}
    memory = aggregator.initial_memory(ServerState(0, sampled, weights), sampled)
    server = ServerState(1, sampled, weights, memory=memory)
    aggregator.weights_to_send(server, range(sampled))
    total = aggregator.start(server)
    for client, update in enumerate(updates):
        total = aggregator.add(total, Reply(client, 1 + client**2, {"w": update}))
    new = aggregator.finish(total, server).weights["w"]
    return (1 - new).float(), aggregator.caveats(len(updates))


def with_outliers(count, seed=0):
    updates = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    updates[-2:] += 50
    return updates


def krum_scores(vectors, f):
    closest = max(len(vectors) - f - 2, 1)
    distances = [[float((v - u).square().sum()) for u in vectors if u is not v] for v in vectors]
    return torch.tensor([sum(sorted(own)[:closest]) for own in distances])


@pytest.mark.parametrize(("m", "replies", "taken"), [(None, 10, 8), (3, 10, 3), (None, 8, 6)])
def test_multikrum(m, replies, taken):
    updates = with_outliers(replies)
    settings = {"name": "multikrum", "num_malicious_nodes": 2, "num_nodes_to_select": m}
    found, caveats = aggregated(settings, updates, sampled=10)
    best = krum_scores(list(updates), 2).argsort()[:taken]
    torch.testing.assert_close(found, updates[best].mean(0))
    assert not caveats


@pytest.mark.parametrize("seed", range(5))
def test_bulyan(seed):
    updates, f = with_outliers(13, seed), 2
    received, selected = list(updates), []
    while len(selected) < len(updates) - 2 * f:
        selected.append(received.pop(krum_scores(received, f).argmin()))
    beta, expected = len(selected) - 2 * f, []
    for values in torch.stack(selected).T:
        expected.append(values[(values - values.median()).abs().argsort()[:beta]].mean())
    found, caveats = aggregated({"name": "bulyan", "num_malicious_nodes": f}, updates)
    torch.testing.assert_close(found, torch.stack(expected))
    assert not caveats


@pytest.mark.parametrize(
    ("settings", "replies", "caveat"),
    [
        ({"name": "multikrum"}, 6, "Krum had 6 replies"),
        ({"name": "multikrum"}, 1, "Krum had 1 replies"),
        ({"name": "multikrum", "num_nodes_to_select": 9}, 10, "takes 9 of 10 replies"),
        ({"name": "bulyan"}, 10, "left the weights as they were"),
    ],
)
def test_too_few_replies_draw_a_caveat(settings, replies, caveat):
    found, (said,) = aggregated(settings | {"num_malicious_nodes": 2}, with_outliers(replies), 11)
    assert caveat in said
    assert found.any() == (settings["name"] != "bulyan")


@pytest.mark.parametrize(
    ("strategy", "least"),
    [
        ({"name": "multikrum", "num_malicious_nodes": 1}, 5),
        ({"name": "multikrum", "num_nodes_to_select": 6}, 6),
        ({"name": "bulyan", "num_malicious_nodes": 1}, 7),
    ],
)
def test_a_round_must_have_clients_enough(tmp_path, strategy, least):
    with pytest.raises(harness.InputError, match=f"at least {least} clients a round"):
        scenarios.federate(tiny(strategy=strategy, clients=least - 1), tmp_path / "few")
    assert not (tmp_path / "few").exists()
    run = scenarios.federate(tiny(strategy=strategy, clients=least), tmp_path / "enough")
    assert "caveats" not in run.rounds()[-1]


@pytest.mark.parametrize(
    ("name", "weights", "clients"),
    [("fedadam", 10**6, 200), ("fedmedian", 10**6, 50), ("bulyan", 10**6, 30), ("krum", 1, 10**4)],
)
def test_replies_that_cannot_fit_are_refused(monkeypatch, name, weights, clients):
    monkeypatch.setenv("METAMONKEY_MEMORY_GIB", "1")
    aggregator = harness.AGGREGATORS.build(name)
    server = ServerState(0, clients, {"w": torch.ones(weights)})
    with pytest.raises(harness.InputError, match=f"holds every reply of a round, and {clients:,}"):
        aggregator.initial_memory(server, clients)
    assert aggregator.initial_memory(server, clients // 2)
