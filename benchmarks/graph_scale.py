"""Fit and predict generated graphs of mean degree 10 with 50 features, each in a fresh process.

OMP_NUM_THREADS=1 python benchmarks/graph_scale.py [--graph communities|random] [--nodes N ...]

The fit includes METIS, and the peak memory includes libraries and data. Accuracy is on the
unlabelled nodes, beside logistic regression on the features alone. An epoch of a small graph has
few steps, so raise `--epochs` there. In a `random` graph, batches lose most edges.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from sklearn.linear_model import LogisticRegression
from timing import describe_machine, print_table

from harness import GATClassifier

CLASSES, FEATURES, DEGREE, COMMUNITY = 10, 50, 10, 500


def generate(count: int, kind: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Nodes in shuffled groups of one class. Four edges in five stay in their group.

    The groups are communities of 500 nodes, or the whole classes, which have no good cut.
    """
    stream = np.random.default_rng(0)
    size = COMMUNITY if kind == "communities" else count // CLASSES
    sources = stream.integers(count, size=count * DEGREE // 2)
    inside = (sources // size * size + stream.integers(size, size=len(sources))) % count
    anywhere = stream.integers(count, size=len(sources))
    targets = np.where(stream.random(len(sources)) < 0.8, inside, anywhere)
    shuffled = stream.permutation(count)
    edges = shuffled[np.stack([sources, targets])]
    y = np.empty(count, dtype=np.int64)
    y[shuffled] = np.arange(count) // size % CLASSES
    X = stream.standard_normal((count, FEATURES), dtype=np.float32)
    X += stream.normal(0, 0.2, (CLASSES, FEATURES)).astype(np.float32)[y]
    return X, y, np.hstack([edges, edges[::-1]])


def measure(count: int, kind: str, epochs: int) -> list[str]:
    X, y, edges = generate(count, kind)
    known = np.arange(count) < count // 2
    start = time.process_time()
    classifier = GATClassifier(epochs=epochs, random_state=0).fit(X, np.where(known, y, -1), edges)
    fitted = time.process_time()
    predicted = classifier.predict(X, edges)
    end = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_bytes = peak if sys.platform == "darwin" else peak * 1024
    sample = min(count // 2, 20_000)
    alone = LogisticRegression().fit(X[:sample], y[:sample]).score(X[-sample:], y[-sample:])
    return [
        f"{count:,}",
        f"{fitted - start:.1f}",
        f"{end - fitted:.1f}",
        f"{1e6 * (end - start) / count:.0f}",
        f"{peak_bytes / 1e9:.2f}",
        f"{np.mean((predicted == y)[~known]):.1%}",
        f"{alone:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", choices=["communities", "random"], default="communities")
    parser.add_argument("--nodes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args()
    print(describe_machine())
    rows = []
    for count in options.nodes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows.append(pool.submit(measure, count, options.graph, options.epochs).result())
    header = ["Nodes", "Fit, s", "Predict, s", "µs a node", "Peak, GB", "Accuracy", "No graph"]
    print_table(f"{options.graph}, {options.epochs} epoch(s), CPU time", header, rows)


if __name__ == "__main__":
    main()
