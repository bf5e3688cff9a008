"""A round beside pfl-research's, on the same clients, model, steps and test set.

    OMP_NUM_THREADS=1 python benchmarks/federation_pfl.py [--cpu-time] [digits] [central-dp] [cifar]

Whole runs take turns. Ours also encodes every message and writes each round's line and checkpoint,
and pfl writes nothing. `--cpu-time` suits a busy machine, but leaves out our waits for the disk.

Install pfl without its own pins, so that both sides run on the same torch:

    pip install -c constraints.txt multiprocess dill absl-py dm-tree attrs
    pip install --no-deps pfl==0.6.0 dp-accounting prv-accountant
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from timing import describe_machine, print_table
from torch.nn.functional import cross_entropy

import harness
import scenarios
from harness.federation.federation import Federation
from harness.tasks.evaluation import evaluate

TURNS = 3
CASES: dict[str, dict[str, Any]] = {
    "digits": {"clients": 100, "rounds": 20},
    "central-dp": {
        "dataset": "fashion-mnist",
        "model": {"name": "mlp", "widths": [32]},
        "clients": 6000,
        "clients_per_round": 300,
        "rounds": 20,
        "training": {"batch_size": None, "epochs": 3},
        "privacy": {"noise_multiplier": 1.0, "clip": 0.3},
    },
    "cifar": {
        "dataset": "cifar10-jpeg",
        "model": "fedavg-cnn",
        "clients": 100,
        "clients_per_round": 10,
        "rounds": 5,
        "training": {"batch_size": 50, "optimizer": {"learning_rate": 0.05}},
    },
}
Clock = Callable[[], float]
Timed = tuple[list[float], float]
"""When each round ended, and the last one's accuracy."""


def ours(config: harness.FederationConfig, clock: Clock) -> Timed:
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        run = scenarios.federate(config, out, callback=lambda _: ends.append(clock()))
        return ends, run.rounds()[-1]["accuracy"]


class _Scoring(TrainingProcessCallback):
    """The test set after each round, by our own function, so that it costs both the same."""

    def __init__(self, federation: Federation, clock: Clock) -> None:
        self.federation, self.clock, self.ends, self.accuracy = federation, clock, [], 0.0

    def after_central_iteration(self, _: Any, model: Any, **__: Any) -> tuple[bool, Metrics]:
        task, test = self.federation.task, self.federation.data.test_examples()
        self.accuracy = evaluate(model.pytorch_model, task, test, torch.device("cpu"))["accuracy"]
        self.ends.append(self.clock())
        return False, Metrics()


def theirs(federation: Federation, clock: Clock) -> Timed:
    """Its clients' examples are normalised beforehand, and they are scored only in round 1."""
    config, training, network = federation.config, federation.training, federation.new_model()
    network.loss = lambda inputs, targets: cross_entropy(network(inputs), targets)
    network.metrics = lambda inputs, targets: {"examples": Weighted(len(targets), 1)}
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    shards = [federation.draw(client, 1).batch() for client in range(config.clients)]
    sampler = get_user_sampler("minimize_reuse", list(range(config.clients)))
    clients = FederatedDataset(lambda client: Dataset(shards[client]), sampler)
    privacy = []
    if config.privacy:
        mechanism = GaussianMechanism(config.privacy.clip, config.privacy.noise_multiplier)
        privacy.append(CentrallyAppliedPrivacyMechanism(mechanism))
    scoring = _Scoring(federation, clock)
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            algorithm_params=NNAlgorithmParams(
                central_num_iterations=config.rounds,
                evaluation_frequency=10**9,
                train_cohort_size=federation.participation.per_round,
                val_cohort_size=0,
            ),
            backend=SimulatedBackend(clients, None, privacy),
            model=model,
            model_train_params=NNTrainHyperParams(
                local_num_epochs=training.epochs,
                local_learning_rate=training.optimizer.learning_rate,
                local_batch_size=training.batch_size,
            ),
            model_eval_params=NNEvalHyperParams(local_batch_size=None),
            callbacks=[scoring],
        )
    return scoring.ends, scoring.accuracy


def compare(name: str, clock: Clock) -> list[str]:
    config = harness.FederationConfig(**CASES[name])
    federation = Federation(config)
    turns = [(theirs(federation, clock), ours(config, clock)) for _ in range(TURNS)]
    cells, medians = [], []
    for runs in zip(*turns, strict=True):
        rounds = [end - start for ends, _ in runs for start, end in pairwise(ends)]
        medians.append(statistics.median(rounds))
        cells += [f"{medians[-1] * 1e3:.0f}", f"{runs[-1][1]:.1%}"]
    return [name, *cells, f"{medians[0] / medians[1]:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--cpu-time", action="store_true")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(describe_machine())
    header = ["", "pfl, ms", "Accuracy", "Ours, ms", "Accuracy", "Times as fast"]
    print_table("The median round", header, [compare(name, clock) for name in options.cases])
