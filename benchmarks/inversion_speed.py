"""The CPU time of one inversion iteration on one thread, beside breaching's.

python benchmarks/inversion_speed.py --data CIFAR10_FOLDER
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from inversion_cases import CASES, Cifar, Victim
from inversion_peer import prepare
from timing import describe_machine, median_seconds, print_table

from attacks.attack import Budget
from attacks.images.matching import GradientMatching
from attacks.images.matching.problem import Problem
from attacks.images.matching.search import Pace

ITERATIONS = 10
"""In each timed call."""


def our_iterations(victim: Victim) -> tuple[Callable[[], None], float]:
    """A call that takes more steps of one long search, and the seconds that preparing it took."""
    start = time.process_time()
    pace = Pace(Budget(None), 1000, None)
    states = GradientMatching().search(Problem(victim.observation), pace, torch.Generator())
    next(states)
    next(states)
    preparation = time.process_time() - start

    def run() -> None:
        for _ in range(ITERATIONS):
            next(states)
            pace.advance()

    return run, preparation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = []
    for name in ("convnet-1", "convnet-8"):
        victim = Cifar(options.data, Path()).victim(CASES[name], 0)
        ours, preparation = our_iterations(victim)
        contenders = {
            "ours": ours,
            "peer": prepare("invertinggradients", victim, ITERATIONS, 0),
            # Its setup and scoring, to be taken off.
            "setup": prepare("invertinggradients", victim, 1, 0),
        }
        times = median_seconds(
            contenders, rounds=options.rounds, turn_seconds=0, clock=time.process_time
        )
        peer, own = (times["peer"] - times["setup"]) / (ITERATIONS - 1), times["ours"] / ITERATIONS
        cells = [f"{1e3 * peer:.1f} ms", f"{1e3 * own:.1f} ms", f"{peer / own:.2f}x"]
        rows.append([str(len(victim.labels)), *cells, f"{preparation:.1f} s"])
    print(describe_machine())
    print_table(
        "One iteration", ["Images", "breaching", "MetaMonkey", "Speed", "Preparation"], rows
    )


if __name__ == "__main__":
    main()
