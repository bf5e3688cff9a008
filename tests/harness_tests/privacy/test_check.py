"""Canaries against Opacus's accountant, on our mechanism and on Flower's, sound and broken."""

import functools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant

import harness
from harness import InputError, RunError
from harness.flower.aggregator import flower
from harness.privacy import central
from harness.privacy.central import PrivateMean
from harness.privacy.mechanisms import noised
from harness.privacy.signal import Signal

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:opacus", "ignore::RuntimeWarning:opacus"
)
Fixed = flower.DifferentialPrivacyServerSideFixedClipping
Adaptive = flower.DifferentialPrivacyServerSideAdaptiveClipping
CLIP, NOISE, COUNT = 0.3, 2.0, 4
TINY = {"weight": torch.ones(1, 2), "bias": torch.tensor(0.0)}


@functools.cache
def by_opacus(noise, rate, rounds):
    accountant = PRVAccountant()
    accountant.history = [(noise, rate, rounds)]
    return accountant.get_epsilon(1e-5)


def check(aggregator, noise=NOISE, rounds=2, clients=COUNT, **more):
    claim = {"epsilon": by_opacus(noise, COUNT / clients, rounds), "clip": CLIP, "weights": TINY}
    return harness.check_epsilon(
        aggregator, rounds=rounds, clients=clients, clients_per_round=COUNT, **claim | more
    )


def ours(noise=NOISE, inner="mean", cls=PrivateMean, **privacy):
    """Its settings always say that the noise is right."""
    return cls(
        inner=harness.AGGREGATORS.resolve(inner),
        settings={"noise_multiplier": NOISE, "clip": CLIP, **privacy},
        noise_multiplier=noise,
        expected_clients=COUNT,
        seed=0,
    )


def named(result):
    assert result.consistent is False
    return [fault.split(":")[0].split(",")[0] for fault in result.faults]


class Unclipped(PrivateMean):
    def add(self, total, reply):
        total.sum.add(reply, 1.0)
        return total


class ClipsEachTensor(PrivateMean):
    def add(self, total, reply):
        update = {n: t * CLIP / t.norm().clamp(min=CLIP) for n, t in reply.update.items()}
        total.sum.add(replace(reply, update=update), 1.0)
        return total


class SameNoise(PrivateMean):
    def finish(self, total, server):
        return super().finish(total, replace(server, round=1))


class FadingNoise(PrivateMean):
    def finish(self, total, server):
        faded = self.model_copy(update={"noise_multiplier": NOISE / server.round})
        return PrivateMean.finish(faded, total, server)


def without_clipping(self, server_round, replies):
    arrays, metrics = self.strategy.aggregate_train(server_round, replies)
    return self._add_noise_to_aggregated_arrays(arrays), metrics


@pytest.mark.parametrize(("target", "noise"), [(1, 3.074), (4, 1.161), (8, 0.833)])
def test_it_agrees_with_the_accountant(target, noise):
    result = check(ours(noise), noise, rounds=200, clients=80)
    assert result.claimed == pytest.approx(target, rel=0.15)
    assert result.estimated == pytest.approx(result.claimed, rel=0.05)
    assert result.interval[0] < result.claimed < result.interval[1]
    assert result.consistent
    assert not result.faults
    assert not result.caveats
    assert "not a bound" in result.summary


@pytest.mark.parametrize(("inner", "rounds"), [("mean", 1), ("fedadam", 3), ("fedavgm", 3)])
def test_few_rounds_and_server_optimizers_do_not_mislead_it(inner, rounds):
    result = check(ours(inner=inner), rounds=rounds)
    assert result.consistent
    assert result.estimated == pytest.approx(result.claimed, rel=0.05)


def test_it_says_that_the_count_of_an_adaptive_clip_is_not_measured():
    result = check(ours(quantile=0.5))
    assert result.consistent
    assert "adaptive clip" in result.caveats[0]
    assert result.estimated == pytest.approx(by_opacus(NOISE / 0.75**0.5, 1, 2), rel=0.05)


@pytest.mark.parametrize(
    ("broken", "faults"),
    [
        (ours(NOISE / 4, "fedadam"), ["The noise is too small"]),
        (ours(inner="fedadam", cls=Unclipped), ["Clipping is missing"]),
        (ours(NOISE / 4, cls=Unclipped), ["Clipping is missing", "The noise is too small"]),
        (ours(cls=ClipsEachTensor), ["Clipping is too loose"]),
        (ours(cls=SameNoise), ["The noise repeats from round to round"]),
        (ours(cls=FadingNoise), ["Later rounds give more away than the first"]),
        ("mean", ["Clipping is missing", "Noise is missing"]),
    ],
)
def test_each_fault_is_named_as_what_it_is(broken, faults):
    assert named(check(broken)) == faults


def test_one_tensor_without_noise_is_found_in_a_huge_model(monkeypatch):
    def spares_the_bias(tensors, std, generator):
        return noised(tensors, std, generator) | {"bias": tensors["bias"]}

    monkeypatch.setattr(central, "noised", spares_the_bias)
    huge = {str(n): torch.empty(10**5, 10**5, device="meta") for n in range(1000)}
    result = check(ours(), rounds=1, weights=huge | TINY)
    assert result.faults == ("Noise is missing: there is none on bias.",)
    assert result.estimated == math.inf


def test_flowers_fixed_clipping_is_measured_and_left_as_it_was():
    inner = flower.FedAvg(fraction_train=0.1, min_available_nodes=40)
    strategy = Fixed(inner, NOISE, CLIP, COUNT)
    before = random.getstate(), torch.get_rng_state()
    result = check(strategy, clients=40)
    assert result.consistent
    assert result.estimated == pytest.approx(result.claimed, rel=0.05)
    assert "equally many examples" in result.summary
    assert not strategy.current_arrays
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])


def test_flowers_adaptive_clipping_is_not_flagged():
    strategy = Adaptive(flower.FedAvg(), 0.5, COUNT, CLIP, clipped_count_stddev=0.5)
    assert check(strategy, 0.5).consistent


@pytest.mark.parametrize(
    ("wrapper", "settings"),
    [
        (Fixed, {"clipping_norm": CLIP}),
        (Adaptive, {"initial_clipping_norm": CLIP, "clipped_count_stddev": 0.3}),
    ],
)
def test_broken_flower_wrappers_are_flagged(wrapper, settings):
    settings |= {"num_sampled_clients": COUNT}
    quiet = check(wrapper(flower.FedAvg(), 0.5 / 4, **settings), 0.5, rounds=1)
    assert named(quiet) == ["The noise is too small"]
    assert quiet.estimated == pytest.approx(by_opacus(0.5 / 4, 1, 1), rel=0.15)
    unclipped = type("Unclipped", (wrapper,), {"aggregate_train": without_clipping})
    loose = check(unclipped(flower.FedAvg(), 0.5, **settings), 0.5, rounds=1)
    assert named(loose) == ["Clipping is missing"]
    assert loose.estimated == math.inf


def test_noise_that_comes_after_momentum_is_flagged():
    strategy = Fixed(flower.FedAvgM(server_momentum=0.9), NOISE, CLIP, COUNT)
    assert named(check(strategy)) == ["Later rounds give more away than the first"]


def test_it_says_when_it_cannot_tell(monkeypatch):
    own = torch.Generator().manual_seed(0)
    monkeypatch.setattr(central, "noised", lambda tensors, std, _: noised(tensors, std, own))
    result = check(ours(20), 20, rounds=1)
    assert result.consistent is None
    assert not result.faults
    assert "too few" in result.summary
    assert result.interval[0] <= result.claimed <= result.interval[1]


def test_an_aggregator_that_ignores_canaries_does_not_pass():
    class Deaf(PrivateMean):
        def add(self, total, reply):
            return total

    result = check(ours(cls=Deaf), rounds=1)
    assert result.consistent is None
    assert "no trace" in result.summary


@pytest.mark.parametrize(("repeats", "scatter"), [(4, 0.02), (32, 0.5), (32, 3.0)])
def test_the_interval_covers_the_truth(repeats, scatter):
    draws = np.random.default_rng(0).normal([1, 0, 0, 0], scatter, (1000, repeats, 4))
    signals = [Signal.of(draw) for draw in draws]
    assert sum(signal.low > 1 for signal in signals) <= 20
    assert sum(signal.high < 1 for signal in signals) <= 20


@pytest.mark.parametrize(
    ("aggregator", "more", "cause"),
    [
        (ours(), {"epsilon": math.nan}, "epsilon: must"),
        (ours(), {"clip": 0}, "clip: must"),
        (ours(), {"weights": {"steps": torch.tensor(1)}}, "weights: give a state dict"),
        (object(), {}, "is neither"),
        (
            flower.DifferentialPrivacyClientSideFixedClipping(flower.FedAvg(), 1, 1, COUNT),
            {},
            "needs a mod",
        ),
        (Fixed(flower.FedAvg(fraction_train=0.5), 1, 1, COUNT), {"clients": 80}, "picks 40 of 80"),
    ],
)
def test_what_cannot_be_checked_is_refused(aggregator, more, cause):
    with pytest.raises(InputError, match=cause):
        check(aggregator, **more)


def test_an_aggregator_that_needs_the_true_shapes_is_told_why_it_failed():
    class Shaped(PrivateMean):
        def add(self, total, reply):
            reply.update["weight"].view(1, 2)

    with pytest.raises(RunError, match="resized"):
        check(ours(cls=Shaped))


@pytest.mark.parametrize("is_seeded", [False, True])
def test_noise_that_anyone_can_draw_again_gets_a_caveat(is_seeded):
    class Strategy(Fixed):
        def aggregate_train(self, server_round, replies):
            if is_seeded:
                np.random.seed(server_round)  # noqa: NPY002
            return super().aggregate_train(server_round, replies)

    result = check(Strategy(flower.FedAvg(), NOISE, CLIP, COUNT))
    assert any("knows the seed" in caveat for caveat in result.caveats) == is_seeded
