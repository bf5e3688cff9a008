"""How well canary clients estimate a central epsilon, and which faults they name.

python benchmarks/epsilon_check.py [accuracy] [settings] [faults] [alarms]

Each mechanism gets the noise that the accountant asks for at a delta of 1e-5, and brackets hold the
estimate's 99% interval. The Flower rows are its server-side wrappers. `accuracy` and `settings`
check sound mechanisms, `faults` broken ones, and `alarms` counts false alarms over 20 seeds.

The check measures only the sum of updates. An adaptive clip also spends epsilon on a noisy count,
so its estimate is low, and more so with few clients.
"""

import argparse
import itertools
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import harness
from harness.aggregation.aggregator import Reply, ServerState
from harness.flower.aggregator import flower
from harness.privacy.central import PrivateMean
from harness.privacy.check import EpsilonCheck
from harness.privacy.epsilon import epsilon, noise_for

Fixed = flower.DifferentialPrivacyServerSideFixedClipping
Adaptive = flower.DifferentialPrivacyServerSideAdaptiveClipping
CLIP = 0.3
LARGE = {"clients": 2000, "clients_per_round": 100, "rounds": 200}
SMALL = {"clients": 200, "clients_per_round": 10, "rounds": 200}
SEEDS = itertools.count()
Build = Callable[[float, int, int], Any]
"""An aggregator from its noise multiplier, its clients in a round and its seed."""


class UnclippedMean(PrivateMean):
    def add(self, total: Any, reply: Reply) -> Any:
        total.sum.add(reply, 1.0)
        return total


class UnclippedFixed(Fixed):
    def aggregate_train(self, server_round: int, replies: Any) -> Any:
        arrays, metrics = self.strategy.aggregate_train(server_round, replies)
        return self._add_noise_to_aggregated_arrays(arrays), metrics


class UnclippedAdaptive(Adaptive):
    aggregate_train = UnclippedFixed.aggregate_train


class FreshNoise(PrivateMean):
    """Its noise follows no seed that the check sets, as if the operating system drew it."""

    def finish(self, total: Any, server: ServerState) -> ServerState:
        return PrivateMean.finish(self.model_copy(update={"seed": next(SEEDS)}), total, server)


def ours(inner: str = "mean", cls: type = PrivateMean, **privacy: float) -> Build:
    return lambda noise, count, seed: cls(
        inner=harness.AGGREGATORS.resolve(inner),
        settings={"noise_multiplier": noise, "clip": CLIP, **privacy},
        noise_multiplier=noise,
        expected_clients=count,
        seed=seed,
    )


def fixed(cls: type = Fixed, inner: Callable[[], Any] = flower.FedAvg) -> Build:
    return lambda noise, count, seed: cls(inner(), noise, CLIP, count)


def adaptive(cls: type = Adaptive) -> Build:
    return lambda noise, count, seed: cls(
        flower.FedAvg(), noise, count, CLIP, clipped_count_stddev=max(count / 20, noise)
    )


MECHANISMS = {
    "privacy": (ours(), ours(cls=UnclippedMean)),
    "privacy, fedadam": (ours("fedadam"), ours("fedadam", UnclippedMean)),
    "Flower, fixed clip": (fixed(), fixed(UnclippedFixed)),
    "Flower, adaptive clip": (adaptive(), adaptive(UnclippedAdaptive)),
}
SETTINGS = {
    "one round": (ours(), SMALL | {"rounds": 1}),
    "all of 10 clients, 50 rounds": (ours(), {"clients": 10, "rounds": 50}),
    "fedavgm": (ours("fedavgm"), SMALL),
    "adaptive clip": (ours(quantile=0.5), SMALL),
    "fresh noise": (ours(cls=FreshNoise), SMALL),
    "fresh noise, all of 4 clients, 50 rounds": (
        ours(cls=FreshNoise),
        {"clients": 4, "rounds": 50},
    ),
}


def check(
    build: Build, target: float, shape: dict[str, int], share: float = 1.0, seed: int = 0
) -> tuple[EpsilonCheck, float, float]:
    """With `share` of the noise that meets `target`."""
    count = shape.get("clients_per_round", shape["clients"])

    def spent(noise: float) -> float:
        return epsilon(count / shape["clients"], noise, shape["rounds"], 1e-5)

    noise = noise_for(target, spent)
    aggregator, start = build(share * noise, count, seed), time.process_time()
    result = harness.check_epsilon(aggregator, epsilon=spent(noise), clip=CLIP, seed=seed, **shape)
    return result, spent(share * noise), time.process_time() - start


def show(name: str, result: EpsilonCheck, accountant: float, seconds: float) -> None:
    low, high = result.interval
    faults = [fault.split(":")[0] for fault in result.faults]
    print(
        f"{name:50} accountant {accountant:6.2f}  estimate {result.estimated:6.2f} "
        f"({low:.2f} to {high:.2f})  consistent {result.consistent} {faults}  {seconds:.1f} s",
        flush=True,
    )


def accuracy() -> None:
    for name, (build, _) in MECHANISMS.items():
        for target in (1, 4, 8):
            show(name, *check(build, target, LARGE))


def settings() -> None:
    for name, (build, shape) in SETTINGS.items():
        show(name, *check(build, 4, shape))


def faults() -> None:
    for name, (build, unclipped) in MECHANISMS.items():
        show(f"{name}, a quarter of the noise", *check(build, 4, SMALL, share=0.25))
        show(f"{name}, no clipping", *check(unclipped, 4, SMALL))
    momentum = fixed(inner=lambda: flower.FedAvgM(server_momentum=0.9))
    show("Flower's wrapper around FedAvgM", *check(momentum, 4, SMALL))
    show("Flower's wrapper around FedAdam", *check(fixed(inner=flower.FedAdam), 4, SMALL))


def alarms() -> None:
    shape = {"clients": 10, "rounds": 2}
    builds = {
        "privacy": ours(),
        "privacy, fedadam, adaptive clip": ours("fedadam", quantile=0.5),
        "fresh noise": ours(cls=FreshNoise),
    }
    for name, build in builds.items():
        results = [check(build, 8, shape, seed=seed)[0] for seed in range(20)]
        covered = sum(r.interval[0] <= r.claimed <= r.interval[1] for r in results)
        verdicts = dict(Counter(r.consistent for r in results))
        print(f"{name:35} consistent {verdicts}  claim within interval {covered}", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (accuracy, settings, faults, alarms)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for part in parser.parse_args().parts:
        parts[part]()
