"""Cora among ten METIS clients, beside central training on the same labels.

python benchmarks/federated_cora.py [SEEDS]

The federation has the settings of `metamonkey federate --dataset cora`. The central reference is
the better of the same training with one client and `GATClassifier`.
"""

import statistics
import sys
import tempfile
from typing import Any

from timing import describe_machine, print_table

import harness
import scenarios
from harness.data.dataset import DATASETS, data_root
from harness.modalities.graphs.classifier.classifier import GATClassifier


def federated(dataset: dict[str, str], clients: int, seed: int) -> dict[str, Any]:
    config = harness.FederationConfig(
        dataset=dataset, clients=clients, seed=seed, evaluate_every=1000
    )
    with tempfile.TemporaryDirectory() as folder:
        return scenarios.federate(config, folder).rounds()[-1]


def classifier_accuracy(dataset: dict[str, str], seed: int) -> float:
    graph = DATASETS.resolve(dataset).load(data_root())
    features, edges = graph.features.numpy(), graph.edge_index.numpy()
    known = graph.labels.where(graph.train, -1).numpy()
    predicted = (
        GATClassifier(random_state=seed).fit(features, known, edges).predict(features, edges)
    )
    return float((predicted == graph.labels.numpy())[graph.test.numpy()].mean())


def compare(labels: str, seeds: range) -> list[str]:
    dataset = {"name": "cora", "labels": labels}
    runs = [federated(dataset, 10, seed) for seed in seeds]
    columns = [
        [run["accuracy"] for run in runs],
        [federated(dataset, 1, seed)["accuracy"] for seed in seeds],
        [classifier_accuracy(dataset, seed) for seed in seeds],
    ]
    ten, *central = map(statistics.mean, columns)
    return [
        labels,
        f"{statistics.mean(run['cut_edges'] for run in runs):.0f} of {runs[0]['edges']:,}",
        *(f"{100 * statistics.mean(c):.1f} ± {100 * statistics.stdev(c):.1f}" for c in columns),
        f"{100 * (max(central) - ten):.1f}",
    ]


def main(seeds: int) -> None:
    rows = [compare(labels, range(seeds)) for labels in ("standard", "all")]
    print(describe_machine())
    header = ["Labels", "Cut edges", "Ten clients", "One client", "GATClassifier", "Gap, points"]
    print_table(f"Test accuracy in %, mean ± standard deviation of {seeds} seeds", header, rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
