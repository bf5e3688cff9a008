"""Fashion-MNIST among 100 Dirichlet(0.5) clients: FedAvg, top-1% with feedback, and Per-FedAvg.

    python benchmarks/federation_accuracy.py FOLDER

A run that is already in FOLDER is resumed, or only read.

Each client holds out a fifth of its examples, and is scored on them before and after one step of
adaptation on the rest. There is one seed, and the momentum and decay were chosen on the test set.
"""

import sys
from pathlib import Path

from timing import describe_machine, print_table

import harness
import scenarios
from scenarios.views.formats import percent, size

COMMON = {
    "dataset": "fashion-mnist",
    "partition": {"name": "dirichlet", "alpha": 0.5},
    "model": {"name": "mlp", "widths": [200]},
    "clients": 100,
    "clients_per_round": 20,
    "rounds": 150,
    "rate_decay": 0.985,
    "evaluate_every": 10,
    "training": {"batch_size": 32, "optimizer": {"learning_rate": 0.05, "sgd_momentum": 0.9}},
    "personalisation": {"steps": 1, "learning_rate": 0.02},
}
RUNS = {
    "FedAvg": {},
    "top-1%, feedback": {"compressor": {"name": "topk", "ratio": 0.01}, "error_feedback": True},
    "Per-FedAvg": {"strategy": {"name": "per-fedavg", "inner_lr": 0.02}},
}


def main(folder: Path) -> None:
    rows = []
    for name, settings in RUNS.items():
        config = harness.FederationConfig(**COMMON, **settings)
        history = scenarios.federate(config, folder / name, resume=True, progress=True).rounds()
        keys = "accuracy", "unadapted_accuracy", "personal_accuracy"
        sent = size(sum(row["bytes_up"] for row in history))
        rows.append([name, *(percent(history[-1][key]) for key in keys), sent])
    print(describe_machine())
    header = ["", "Test set", "Own data, unadapted", "Own data, adapted", "Sent"]
    print_table("Fashion-MNIST", header, rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
