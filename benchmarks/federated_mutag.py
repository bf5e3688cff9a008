"""MUTAG among five clients, beside the same model trained centrally.

python benchmarks/federated_mutag.py [SPLITS]

It needs the folder MUTAG, in the TU format, in the data folder. The federation has the settings of
`metamonkey federate --dataset MUTAG --clients 5`. Central training is a plain loop of torch's Adam
over PyG's loader, with the same model and starting weights, and an epoch for each round.

Each split has its own seed, and no run stops early. A split has few test graphs, so small gaps are
within the noise.
"""

import statistics
import sys
import tempfile

import torch
from timing import describe_machine, print_table
from torch_geometric.loader import DataLoader

import harness
import scenarios
from harness.federation.federation import Federation


def federated(config: harness.FederationConfig) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return scenarios.federate(config, folder).rounds()[-1]["accuracy"]


def central_and_commonest(config: harness.FederationConfig) -> tuple[float, float]:
    federation = Federation(config)
    model, train = federation.new_model(), federation.data.train  # type: ignore[attr-defined]
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(config.seed)
    pairs = list(zip(train.graphs, train.labels, strict=True))
    for _ in range(config.rounds):
        for graphs, labels in DataLoader(pairs, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(graphs), labels).backward()
            optimizer.step()
    graphs, labels = federation.data.test_examples().batch()
    guesses = model.eval()(graphs).argmax(1), train.labels.mode().values
    central, commonest = (float((guess == labels).float().mean()) for guess in guesses)
    return central, commonest


def main(splits: int) -> None:
    scores = []
    for split in range(splits):
        dataset = {"name": "graphs", "path": "MUTAG", "split_seed": split}
        config = harness.FederationConfig(
            dataset=dataset, clients=5, seed=split, evaluate_every=1000
        )
        scores.append([federated(config), *central_and_commonest(config)])
    scores.append([statistics.mean(column) for column in zip(*scores, strict=True)])
    names = [*map(str, range(splits)), "Mean"]
    rows = [[n, *(f"{100 * s:.1f}" for s in row)] for n, row in zip(names, scores, strict=True)]
    print(describe_machine())
    print_table("Test accuracy in %", ["Split", "Five clients", "Central", "Commonest class"], rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
