"""Rows of UCI Adult, rebuilt from one client's update by `attacks.invert` with no settings.

    python benchmarks/table_inversion.py FOLDER_WITH_ADULT_DATA_AND_TEST

Victims hold rows of adult.data, and adult.test is public. `--tuning` swaps the two.

The model is an untrained `mlp`. Unless a row says otherwise, a victim takes one SGD step on 8 rows.
The attack uses no public rows, so it can score below the commonest values. Such a score bounds
nothing, since an attacker who adds public knowledge may do better.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from timing import describe_machine, print_table

import scenarios
from scenarios.victims.config import VictimsConfig
from scenarios.victims.observe import observe_victims

CASES: dict[str, dict[str, Any]] = {
    "SGD": {},
    "SGD, 16 rows": {"examples": 16},
    "SGD, 32 rows": {"examples": 32},
    "4 steps": {"training": {"batch_size": 2}},
    "Adam": {"training": {"optimizer": {"optimizer": "adam"}}},
    "Top 10%": {"compressor": {"name": "topk", "ratio": 0.1}},
    "Top 1%": {"compressor": {"name": "topk", "ratio": 0.01}},
    "Signs": {"compressor": "sign"},
    "Noise of 0.001": {"defences": [{"name": "noise", "std": 0.001}]},
}
SHARES = "cell_accuracy", "baseline_cell_accuracy", "lucky_cell_accuracy", "exact_rows"


def attack(dataset: dict[str, Any], case: dict[str, Any], victims: int) -> list[str]:
    settings = {"examples": 8, "training": {"batch_size": None}} | case
    config = VictimsConfig(dataset=dataset, victims=victims, **settings)
    with tempfile.TemporaryDirectory() as out:
        scores = [r["scores"] for r in scenarios.audit(observe_victims(config, out))]
    return [f"{fmean(score[key] for score in scores):.1%}" for key in SHARES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--victims", type=int, default=10)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tuning", action="store_true")
    options = parser.parse_args()
    files = options.folder / "adult.data", options.folder / "adult.test"
    private, public = reversed(files) if options.tuning else files
    dataset = {"name": "table", "path": private, "test": public, "target": -1}
    rows = [[name, *attack(dataset, CASES[name], options.victims)] for name in options.cases]
    print(describe_machine())
    header = ["Update", "Cells right", "Commonest values", "Lucky guess", "Exact rows"]
    print_table("UCI Adult", header, rows)


if __name__ == "__main__":
    main()
