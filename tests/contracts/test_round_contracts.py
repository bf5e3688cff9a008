"""Every built-in component keeps its seam's contract, and broken ones are caught."""

import threading
from dataclasses import replace

import pytest
import torch
from flower_grid import run_embedded
from flwr.serverapp import ServerApp

import harness
from harness import ClientResult, Distortion, contracts
from harness.engines.grid import GridExchange, client_app
from harness.federation.client import Client


def built_in(registry):
    own = [name for name in registry if registry[name].__module__.startswith("harness.")]
    return pytest.mark.parametrize(
        "name", [n for n in own if "plugins" not in registry[n].__module__]
    )


BATCHES = {
    "classification": (torch.randn(6, 3), torch.arange(6) % 3),
    "binary": (torch.randn(6, 1), torch.arange(6) % 2),
    "multilabel": (torch.randn(6, 3), torch.eye(3).repeat(2, 1)),
    "regression": (torch.randn(6, 1), torch.arange(6.0)),
    "next-token": (torch.randn(6, 4, 5), torch.arange(24).view(6, 4) % 5),
}


@built_in(harness.TASKS)
def test_tasks(name):
    contracts.check_task(harness.TASKS.build(name), *BATCHES[name])


@built_in(harness.DEFENCES)
def test_defences(name):
    contracts.check_defence(harness.DEFENCES.build(name))


@built_in(harness.COMPRESSORS)
def test_compressors(name):
    contracts.check_compressor(harness.COMPRESSORS.build(name))


@built_in(harness.ALGORITHMS)
def test_algorithms(name):
    needs = {"model": {"name": "convnet", "width": 1}} if name == "fedbn" else {}
    contracts.check_algorithm(harness.ALGORITHMS.build(name), **needs)


@built_in(harness.AGGREGATORS)
def test_aggregators(name):
    contracts.check_aggregator(harness.AGGREGATORS.build(name))


class AsFlowerNodes(harness.Cohort):
    """What Ray runs, without Ray."""

    def serve(self, federation, server):
        app, client, count = ServerApp(), Client(federation), federation.config.clients
        app.main()(lambda grid, _: server(GridExchange(grid, count, threading.Event())))
        run_embedded(app, client_app(lambda _: client), count)


@pytest.mark.parametrize(
    "cohort",
    [*map(harness.COHORTS.build, ["embedded", "sequential", "vectorised"]), AsFlowerNodes()],
)
def test_cohorts(cohort):
    contracts.check_cohort(cohort)


class Summed(harness.Task):
    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets).square().sum()


class GlobalNoise(harness.Defence):
    def apply(self, update, generator):
        return {name: t + torch.randn_like(t) for name, t in update.items()}


class InPlace(harness.Defence):
    def apply(self, update, generator):
        return {name: t.mul_(2) for name, t in update.items()}


class QuietNoise(harness.Defence):
    def apply(self, update, generator):
        return {n: t + 0.25 * torch.randn(t.shape, generator=generator) for n, t in update.items()}

    def privacy_event(self):
        return harness.GaussianNoising(1.0)


class FalselyMasked(harness.Defence):
    def apply(self, update, generator):
        return {name: t.relu().sqrt() for name, t in update.items()}

    def distortion(self):
        return Distortion(masked=True)


class Detaching(harness.Defence):
    def defend_batch(self, inputs, targets, generator):
        return inputs.detach().round(), targets


class Remembering(harness.ClientAlgorithm):
    def client_update(self, broadcast, state, examples, context, calls=[]):  # noqa: B006
        calls.append(1)
        update = context.train(broadcast.weights, examples)
        return ClientResult({name: len(calls) * t for name, t in update.items()})


class Adding(harness.AGGREGATORS["mean"]):
    def finish(self, total, server):
        return replace(server, weights={n: w + total.update[n] for n, w in server.weights.items()})


class Backwards(harness.Cohort):
    def run(self, client, calls):
        return map(client, list(calls)[::-1])


@pytest.mark.parametrize(
    ("check", "broken"),
    [
        (lambda: contracts.check_task(Summed(), *BATCHES["regression"]), "must be a mean"),
        (lambda: contracts.check_defence(GlobalNoise()), "draw from the generator"),
        (lambda: contracts.check_defence(InPlace()), "leave the update"),
        (lambda: contracts.check_defence(QuietNoise()), "add the noise it declares"),
        (lambda: contracts.check_defence(FalselyMasked()), "did something else"),
        (lambda: contracts.check_defence(Detaching()), "differentiate through it"),
        (lambda: contracts.check_algorithm(Remembering()), "in its state"),
        (lambda: contracts.check_aggregator(Adding()), "must subtract"),
        (lambda: contracts.check_cohort(Backwards()), "order of the calls"),
    ],
)
def test_a_broken_promise_is_named(check, broken):
    with pytest.raises(AssertionError, match=broken):
        check()
