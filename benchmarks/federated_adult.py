"""UCI Adult among 20 clients with default settings, beside central models on the same features.

python benchmarks/federated_adult.py FOLDER_WITH_ADULT_DATA_AND_TEST

Clients hold equal random shares of adult.data. Accuracy is on adult.test, after the last round.
"""

import sys
import tempfile
from pathlib import Path

from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from timing import describe_machine, print_table

import harness
import scenarios

SEEDS = (0, 1, 2)


def main(folder: Path) -> None:
    dataset = harness.DATASETS.build(folder / "adult.data", test=folder / "adult.test", target=-1)
    accuracies = []
    for seed in SEEDS:
        config = harness.FederationConfig(dataset=dataset, clients=20, seed=seed)
        with tempfile.TemporaryDirectory() as out:
            accuracies.append(scenarios.federate(config, out).rounds()[-1]["accuracy"])
    rows = [["FedAvg, 20 clients", ", ".join(f"{accuracy:.1%}" for accuracy in accuracies)]]

    data = dataset.load(folder)
    train, test = data.train.batch(), data.test.batch()
    for name, model in (
        ("Logistic regression, central", LogisticRegression(max_iter=1000)),
        ("The commonest class", DummyClassifier()),
    ):
        model.fit(*(part.numpy() for part in train))
        rows.append([name, f"{model.score(*(part.numpy() for part in test)):.1%}"])
    print(describe_machine())
    print_table("UCI Adult", ["", "Test accuracy"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
