"""GATClassifier on Cora's standard split: accuracy over ten seeds, and an epoch beside PyG's.

OMP_NUM_THREADS=1 python benchmarks/graph_cora.py --data DIR [--only accuracy|speed]

A fit sees no validation label. The defaults were chosen on the validation nodes, with other seeds.
The peer is PyG's stock recipe, with dense features and one output head. The classifier's epoch is a
whole fit, input handling included, divided by its epochs. It keeps features sparse and computes
only the two hops that reach a label, so labelling every node shows the first saving alone.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from timing import describe_machine, median_seconds, print_table
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.nn import GATConv
from torch_geometric.transforms import NormalizeFeatures

from harness import GATClassifier

BATCHES = {"whole graph": {}, "20 parts, 10 a batch": {"parts": 20, "parts_per_batch": 10}}
TIMED_EPOCHS = 50


def accuracy(cora: Data, seeds: int) -> None:
    rows = []
    for name, settings in BATCHES.items():
        scores = []
        for seed in range(seeds):
            classifier = GATClassifier(random_state=seed, **settings)
            classifier.fit(cora.x, cora.y.where(cora.train_mask, -1), cora.edge_index)
            test_labels = cora.y.where(cora.test_mask, -1)
            scores.append(100 * classifier.score(cora.x, test_labels, cora.edge_index))
        mean = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
        rows.append([name, mean, f"{min(scores):.1f} to {max(scores):.1f}"])
    print_table(f"Test accuracy, seeds 0 to {seeds - 1}", ["Batches", "Mean, %", "Range"], rows)


def stock_epoch(cora: Data, training: torch.Tensor, validate: bool) -> Callable[[], None]:
    """PyG's recipe: dense row-normalised features, dropout 0.6, one output head, Adam."""
    x, edges, y = NormalizeFeatures()(cora).x, cora.edge_index, cora.y
    first = GATConv(cora.num_features, 8, heads=8, dropout=0.6)
    second = GATConv(64, int(y.max()) + 1, heads=1, concat=False, dropout=0.6)
    model = torch.nn.ModuleList([first, second])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)

    def logits() -> torch.Tensor:
        hidden = F.elu(first(F.dropout(x, 0.6, model.training), edges))
        return second(F.dropout(hidden, 0.6, model.training), edges)

    def epoch() -> None:
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(logits()[training], y[training]).backward()
        optimizer.step()
        if validate:
            model.eval()
            with torch.no_grad():
                (logits().argmax(1) == y)[cora.val_mask].sum().item()

    return epoch


def whole_fit(cora: Data, training: torch.Tensor, validate: bool) -> Callable[[], object]:
    labels = cora.y.where(training | cora.val_mask if validate else training, -1)
    validation = cora.val_mask if validate else None
    classifier = GATClassifier(epochs=TIMED_EPOCHS, random_state=0)
    return lambda: classifier.fit(cora.x, labels, cora.edge_index, validation=validation)


def speed(cora: Data) -> None:
    cases = {
        "140 labels": (cora.train_mask, False),
        "140 labels, validated every epoch": (cora.train_mask, True),
        "every node labelled": (torch.ones_like(cora.train_mask), False),
    }
    rows = []
    for name, case in cases.items():
        contenders = {"ours": whole_fit(cora, *case), "stock": stock_epoch(cora, *case)}
        seconds = median_seconds(contenders, rounds=3, turn_seconds=0.5, clock=time.process_time)
        ours, stock = 1000 * seconds["ours"] / TIMED_EPOCHS, 1000 * seconds["stock"]
        rows.append([name, f"{ours:.1f}", f"{stock:.1f}", f"{ours / stock:.2f}"])
    print_table("An epoch, CPU time", ["Case", "GATClassifier, ms", "PyG, ms", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--data", type=Path, default=os.environ.get("METAMONKEY_DATA", "data"))
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    folder = options.data / "Cora" / "raw"
    if not folder.is_dir():
        parser.error(f"Cora's Planetoid files are not in {folder}. Give --data.")
    cora = read_planetoid_data(str(folder), "cora")
    print(describe_machine())
    if options.only != "speed":
        accuracy(cora, options.seeds)
    if options.only != "accuracy":
        speed(cora)


if __name__ == "__main__":
    main()
