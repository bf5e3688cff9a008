"""The embedded engine beside a stock Flower app, and as clients multiply.

    python benchmarks/federation_speed.py [process] [scale] [memory]

The "process" part starts Ray. Run it where there is no network but loopback.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import federation_peers as peers
import numpy as np
from timing import describe_machine, print_table

import harness
import scenarios


def process(folder: Path) -> None:
    def timed(*arguments: object, **variables: str) -> tuple[float, str]:
        start = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=True
        )
        return time.perf_counter() - start, done.stdout

    # Without this file in its HOME, a Ray head probes cloud metadata addresses.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    offline = {"HOME": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    theirs, printed = timed(peers.__file__, 1, **offline)
    size = "--clients", peers.CLIENTS, "--rounds", peers.ROUNDS
    ours, _ = timed("-m", "scenarios.cli", "federate", *size, "--out", folder / "process")
    accuracy = scenarios.RunFolder(folder / "process").rounds()[-1]["accuracy"]
    rows = [
        ["Stock Flower on Ray", f"{theirs:.1f}", f"{float(printed.split()[-1]):.1%}", "1"],
        ["`metamonkey federate`", f"{ours:.1f}", f"{accuracy:.1%}", f"{theirs / ours:.1f}"],
    ]
    print_table("Whole process", ["", "Seconds", "Accuracy", "Times as fast"], rows)


def scale(folder: Path) -> None:
    """With error feedback, so that every client that has trained holds a model's worth of state."""
    settings = {"clients_per_round": 50, "rounds": 30, "compressor": "topk", "error_feedback": True}
    compare("50 clients a round", folder / "scale", settings, (100, 10_000))


def memory(folder: Path) -> None:
    settings = {"model": {"name": "mlp", "widths": [256, 128]}, "rounds": 3}
    compare("Every client in each round", folder / "memory", settings, (10, 1000))


def compare(title: str, folder: Path, settings: dict[str, Any], sizes: tuple[int, int]) -> None:
    """Each size in a fresh process, on generated images."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (200_000, 1, 8, 8), dtype=np.uint8), rng.integers(0, 10, 200_000)
    folder.mkdir()
    np.savez(folder / "noise.npz", x_train=x, y_train=y, x_test=x[:500], y_test=y[:500])
    results = []
    for clients in sizes:
        own = settings | {"dataset": f"{folder}/noise.npz", "clients": clients, "max_examples": 16}
        command = [sys.executable, __file__, "one-run", json.dumps(own), f"{folder}/{clients}"]
        results.append(json.loads(subprocess.run(command, capture_output=True, check=True).stdout))
    rows = [
        [name, f"{few:.0f}", f"{many:.0f}"]
        for name, few, many in zip(("Round, ms", "Peak memory, MB"), *results, strict=True)
    ]
    print_table(title, ["", *(f"{clients:,} clients" for clients in sizes)], rows)


def one_run(settings: str, out: str) -> None:
    config, ends = harness.FederationConfig(**json.loads(settings)), []
    scenarios.federate(config, out, callback=lambda _: ends.append(time.perf_counter()))
    seconds = statistics.median(end - start for start, end in pairwise(ends))
    print(json.dumps([seconds * 1e3, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["one-run"]:
        one_run(*sys.argv[2:])
    else:
        print(describe_machine())
        parts = {"process": process, "scale": scale, "memory": memory}
        with tempfile.TemporaryDirectory() as scratch:
            for part in sys.argv[1:] or parts:
                parts[part](Path(scratch))
