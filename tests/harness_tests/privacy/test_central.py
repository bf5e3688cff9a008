"""Central privacy and target epsilons, against arithmetic on the messages and against Opacus."""

import math

import pytest
import torch
from federations import WITH_BATCH_NORM, tiny, trained, weights_of
from opacus.accountants import PRVAccountant

import scenarios
from harness import FederationConfig, InputError, Observation
from harness.aggregation.mean import Mean
from harness.federation.federation import Federation
from harness.privacy.epsilon import epsilon, renyi_epsilon

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:opacus", "ignore::RuntimeWarning:opacus"
)
STILL = {"training": {"optimizer": {"learning_rate": 0}}, "model": {"name": "mlp", "widths": [100]}}


class Filtering(Mean):
    def add(self, total, reply):
        return super().add(total, reply) if reply.examples > 1 else total


class Reporting(Mean):
    def facts(self, server):
        return {"memory": server.memory}


def opacus_epsilon(rate, multiplier, steps):
    accountant = PRVAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(1e-5)


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten() for name in sorted(tensors)])


def step_of(config, run):
    return flat(Federation(config).new_model().state_dict()) - flat(weights_of(run))


@pytest.mark.parametrize(
    "mechanism", [(0.05, 1.0, 200), (0.01, 2.0, 70), (1.0, 3.0, 5), (0.3, 0.8, 1)]
)
def test_epsilon_is_the_prv_accountants(mechanism):
    expected = opacus_epsilon(*mechanism)
    assert epsilon(*mechanism, 1e-5) == pytest.approx(expected, rel=0.01, abs=0.01)
    assert epsilon(*mechanism, 1e-5) < renyi_epsilon(*mechanism, 1e-5)


def test_hardly_any_noise_or_a_tiny_delta_still_gives_a_bound():
    assert epsilon(1.0, 0.005, 3, 1e-5) > 1e4
    assert epsilon(0.1, 1.0, 10, 1e-30) == renyi_epsilon(0.1, 1.0, 10, 1e-30)


def test_the_step_is_the_clipped_sum_over_the_expected_clients(tmp_path):
    privacy = {"noise_multiplier": 1e-6, "clip": 0.06}
    settings = {"clients": 20, "clients_per_round": 8, "rounds": 1, "privacy": privacy, "seed": 1}
    count = len(Federation(tiny(**settings)).participation.present(1))
    config = tiny(capture={"rounds": [1], "count": count}, **settings)
    run = scenarios.federate(config, tmp_path)
    updates = torch.stack([flat(Observation.load(file).update) for file in run.observations()])
    norms = updates.norm(dim=1, keepdim=True)
    assert count != 8
    assert norms.min() < 0.06 < norms.max()
    expected = (updates * (0.06 / norms).clamp(max=1)).sum(0) / 8
    torch.testing.assert_close(step_of(config, run), expected, atol=1e-7, rtol=1e-4)


def test_noise_has_its_size_in_every_round_even_one_without_clients(tmp_path):
    privacy = {"noise_multiplier": 2, "clip": 0.1}
    config = tiny(clients=50, clients_per_round=1, rounds=16, privacy=privacy, **STILL)
    run = scenarios.federate(config, tmp_path)
    assert min(row["clients"] for row in run.rounds()) == 0
    assert step_of(config, run).std().item() == pytest.approx(2 * 0.1 * 4, rel=0.03)


def test_an_aggregator_behind_the_noise_keeps_its_facts(tmp_path):
    config = tiny(rounds=1, privacy={"noise_multiplier": 1}, strategy=Reporting())
    assert scenarios.federate(config, tmp_path).rounds()[0]["memory"] is None


def test_clients_are_sampled_each_by_itself():
    config = tiny(clients=200, clients_per_round=20, privacy={"noise_multiplier": 1})
    participation = Federation(config).participation
    sizes = torch.tensor([float(len(participation.present(at))) for at in range(1, 1500)])
    assert (sizes.mean().item(), sizes.var().item()) == pytest.approx((20, 18), rel=0.1)


def test_a_target_is_met_and_the_two_guarantees_are_reported_apart(tmp_path):
    local = [{"name": "clip", "norm": 0.1}, {"name": "noise", "std": 0.02}]
    settings = {"clients": 20, "clients_per_round": 5, "rounds": 3, "defences": local}
    run = scenarios.federate(tiny(privacy={"epsilon": 2, "clip": 0.3}, **settings), tmp_path)
    last = run.rounds()[-1]
    assert 1.97 < last["central_epsilon"] <= 2 < 50 < last["epsilon"]
    assert opacus_epsilon(0.25, last["central_noise_multiplier"], 3) == pytest.approx(2, rel=0.02)
    page = scenarios.write_report(run).read_text(encoding="utf-8")
    assert "against a server that reads them all" in page
    assert "nothing against the server" in page
    with pytest.raises(InputError, match="set for 3 rounds"):
        scenarios.federate(
            tiny(privacy={"epsilon": 2, "clip": 0.3}, **settings | {"rounds": 4}),
            tmp_path,
            resume=True,
        )


def test_dp_sgd_meets_a_target_for_its_most_exposed_client(tmp_path, command):
    training = {"batch_size": 100, "rule": {"name": "dp-sgd", "epsilon": 3}}
    settings = {"partition": "dirichlet", "max_examples": None, "clients_per_round": 2, "rounds": 3}
    config = tiny(training=training, **settings)
    last = scenarios.federate(config, tmp_path).rounds()[-1]
    federation = Federation(config)
    spent = [
        opacus_epsilon(
            min(100 / len(rows), 1), last["noise_multiplier"], sent * math.ceil(len(rows) / 100)
        )
        for rows, sent in zip(
            federation.shards, federation.participation.messages().tolist(), strict=True
        )
        if sent
    ]
    assert 2.96 < last["epsilon"] <= 3
    assert max(spent) == pytest.approx(3, rel=0.02)
    command("federate", "--resume", "--out", tmp_path)


@pytest.mark.parametrize("clients", [3, 12])
def test_a_target_is_met_where_the_partition_decides_the_clients(clients):
    federation = Federation(
        FederationConfig(
            partition=torch.arange(20 * clients).view(clients, 20).tolist(),
            training={"batch_size": 5, "rule": {"name": "dp-sgd", "epsilon": 3}},
        )
    )
    noise = federation.training.rule.noise_multiplier
    assert opacus_epsilon(5 / 20, noise, 10 * 4) == pytest.approx(3, rel=0.02)


def test_an_adaptive_clip_finds_its_quantile_and_pays_for_the_count(tmp_path):
    privacy = {"noise_multiplier": 0.01, "clip": 0.5, "quantile": 0.5, "clip_rate": 0.4}
    settings = {"clients": 40, "rounds": 20, "capture": {"rounds": [20], "count": 40}}
    run = scenarios.federate(tiny(privacy=privacy, **settings), tmp_path / "a")
    norms = torch.stack([flat(Observation.load(file).update).norm() for file in run.observations()])
    assert norms.quantile(0.2) < run.rounds()[-1]["clip"] < norms.quantile(0.8)

    config = tiny(rounds=1, privacy={"noise_multiplier": 1, "quantile": 0.5}, **STILL)
    step = step_of(config, scenarios.federate(config, tmp_path / "b"))
    assert step.std().item() == pytest.approx((1 - 1 / 4) ** -0.5 / 4, rel=0.03)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"privacy": {"clip": 1}}, "privacy: give either"),
        ({"privacy": {"epsilon": 1, "noise_multiplier": 1}}, "privacy: give either"),
        ({"privacy": {"epsilon": 1, "clip_rate": 1}}, "needs a quantile"),
        ({"privacy": {"epsilon": 1}, "strategy": "fedmedian"}, "only a noisy mean"),
        ({"privacy": {"epsilon": 1}, "strategy": Filtering()}, "only a noisy mean"),
        ({"privacy": {"epsilon": 1}, "model": WITH_BATCH_NORM}, "buffers travel"),
        ({"training": {"rule": {"name": "dp-sgd", "epsilon": 1}}}, "max_examples"),
        ({"training": {"rule": {"name": "dp-sgd", "epsilon": 1, "noise_multiplier": 1}}}, "either"),
    ],
)
def test_privacy_that_cannot_hold_is_refused_before_training(settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        trained(tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
