"""Few-shot node classification on Cora: MAML and Proto-MAML beside fine-tuning.

python benchmarks/fewshot_cora.py [--only accuracy|tuning|speed]

`tuning` scores the `CANDIDATES` on validation tasks of other splits of the classes, with another
seed. `accuracy` scores the `CHOSEN` settings on test tasks.

Validation tasks choose how many iterations, or epochs of pre-training, are kept, and 0 means
untrained weights. Cora has only seven classes, so the tuning splits share classes with the reported
ones, but no test pair. Differences are paired by task. Their interval over tasks holds for these
splits, and the one over splits for Cora's splits at large. `speed` times stacked tasks beside one
at a time.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from timing import describe_machine, median_seconds, print_table
from torch import Tensor

from scenarios import Experiment, MamlConfig
from scenarios.fewshot.baseline import fine_tuned, pretrained_encoders
from scenarios.fewshot.experiment import mean_and_interval
from scenarios.fewshot.training import Training

SPLITS = range(5)
TUNING_SPLITS = (5, 10, 13)  # Their pairs of validation classes are no test pair of SPLITS.


def proto(temperature: float, **settings: float) -> dict[str, Any]:
    algorithm = {"name": "proto-maml", "temperature": temperature}
    return {"algorithm": algorithm, "steps": 1, "iterations": 100, **settings}


CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "Proto-MAML": [
        proto(0.1, inner_lr=0.3, outer_lr=0.001),
        proto(0.03, inner_lr=0.01, outer_lr=0.001),
        proto(0.03, inner_lr=0.1, outer_lr=0.0005),
    ],
    "MAML": [
        {"inner_lr": 10.0, "outer_lr": 0.003},
        {"inner_lr": 100.0, "outer_lr": 0.003},
        {"inner_lr": 100.0, "outer_lr": 0.001},
    ],
    "Fine-tuning": [
        {"inner_lr": 10.0, "steps": 1},
        {"inner_lr": 10.0, "steps": 5},
        {"inner_lr": 2.0, "steps": 5},
    ],
    "Fine-tuning from prototypes": [
        proto(0.03, inner_lr=0.01, steps=1),
        proto(0.1, inner_lr=0.3, steps=1),
        proto(0.1, inner_lr=0.1, steps=5),
    ],
}
CHOSEN: dict[str, dict[str, Any]] = {
    # Steps mattered most to the baselines, so Proto-MAML adapts as the best one from prototypes.
    "Proto-MAML": proto(0.1, inner_lr=0.1, steps=5, outer_lr=0.001, iterations=50),
    "Fine-tuning": {"inner_lr": 2.0, "steps": 5},
    "MAML": {"inner_lr": 10.0, "outer_lr": 0.003},
}
_encoders: dict[Any, Any] = {}


def trained(method: str, split: int, **settings: Any) -> tuple[Experiment, int, float]:
    """At its best validation: the experiment, its iterations or epochs, and the accuracy."""
    config = MamlConfig(dataset={"name": "cora", "split_seed": split}, **settings)
    experiment = Experiment(config)
    if method.startswith("Fine-tuning"):
        key = split, config.seed, config.model
        if key not in _encoders:
            _encoders[key] = list(
                pretrained_encoders(experiment, config.dataset.pretraining_epochs)
            )
        baseline, row = fine_tuned(experiment, _encoders[key])
        return baseline, row["epochs"], row["accuracy"]
    training = Training(experiment)
    for _ in training.iterate():
        pass
    experiment.learner.load_state_dict(training.best)
    return experiment, training.best_row["round"], training.best_row["accuracy"]


def tuning() -> None:
    for method, candidates in CANDIDATES.items():
        rows = []
        for settings in candidates:
            runs = [
                trained(method, s, seed=1, validation_tasks=40, **settings) for s in TUNING_SPLITS
            ]
            cells = [f"{100 * score:.1f} ({kept})" for _, kept, score in runs]
            rows.append([str(settings), *cells, f"{100 * statistics.mean(r[2] for r in runs):.1f}"])
        header = ["Settings", *(f"Split {split}" for split in TUNING_SPLITS), "Mean"]
        print_table(f"{method}: validation accuracy in % (training kept)", header, rows)


def percent(values: Tensor, sign: str = "") -> str:
    mean, interval = mean_and_interval(100 * values)
    return f"{mean:{sign}.1f} ± {interval:.1f}"


def accuracy() -> None:
    scores, rows = {}, []
    for method, settings in CHOSEN.items():
        by_split, cells = [], []
        for split in SPLITS:
            experiment, kept, _ = trained(method, split, **settings)
            config = experiment.config
            by_split.append(experiment.scores("test", config.test_tasks, config.steps)["accuracy"])
            cells.append(f"{percent(by_split[-1])} ({kept})")
        scores[method] = torch.stack(by_split)
        rows.append([method, *cells, f"{100 * scores[method].mean():.1f}"])
    splits = [f"Split {split}" for split in SPLITS]
    print_table("Test accuracy in % (training kept)", ["Method", *splits, "Mean"], rows)

    rows = []
    for learner in ("Proto-MAML", "MAML"):
        gaps = scores[learner] - scores["Fine-tuning"]
        # The splits share their random draws, so a task's five gaps count as one sample.
        means = percent(gaps.mean(0), "+"), percent(gaps.mean(1), "+")
        rows.append([learner, *(percent(gap, "+") for gap in gaps), *means])
    header = ["Method", *splits, "Mean, over tasks", "Mean, over splits"]
    print_table("Points above fine-tuning on the same tasks", header, rows)


def speed() -> None:
    rows = []
    for algorithm in ("maml", "anil", "proto-maml"):
        e = Experiment(MamlConfig(dataset="cora", algorithm=algorithm))
        contenders = {
            "loop": lambda e=e: e.learner.backward(*e.sample("train", 8, 0)),
            "stack": lambda e=e: e.learner.backward(*e.batch("train", 8, 0)),
        }
        loop, stack = median_seconds(contenders, rounds=5, clock=time.process_time).values()
        rows.append([algorithm, f"{1e3 * loop:.0f}", f"{1e3 * stack:.0f}", f"{loop / stack:.1f}"])
    header = ["Algorithm", "One at a time through PyG, ms", "Stacked, ms", "Ratio"]
    print_table("Drawing 8 tasks and taking their meta-gradient", header, rows)


if __name__ == "__main__":
    parts = {"accuracy": accuracy, "tuning": tuning, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(describe_machine())
    for name, part in parts.items():
        if only in (None, name):
            part()
    print(f"\n{time.process_time():.0f} s of CPU")
