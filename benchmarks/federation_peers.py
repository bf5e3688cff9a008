"""FedAvg as a stock Flower app on Ray.

`python benchmarks/federation_peers.py` runs the Flower app, as `federation_speed.py` does.
"""

import functools
import sys

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

CLIENTS, ROUNDS, BATCH, RATE = 100, 20, 16, 0.1
Data = tuple[Tensor, Tensor]


def network() -> nn.Module:
    """MetaMonkey's "cnn" for digits."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(512, 10),
    )


@functools.cache
def digits() -> tuple[list[Data], Data]:
    """Each client's examples, and the test set."""
    from sklearn.datasets import load_digits

    features, targets = load_digits(return_X_y=True)
    x = torch.tensor(features / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    y = torch.tensor(targets)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(y)))
    test, train = order[:355], order[355:]
    return [(x[rows], y[rows]) for rows in train.tensor_split(CLIENTS)], (x[test], y[test])


def train(model: nn.Module, data: Data, epochs: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    order = torch.randperm(len(data[1]))
    for rows in order.split(BATCH) * epochs:
        optimizer.zero_grad()
        cross_entropy(model(data[0][rows]), data[1][rows]).backward()
        optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module) -> float:
    x, y = digits()[1]
    return (model(x).argmax(1) == y).float().mean().item()


def stock_flower(epochs: int) -> None:
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid, ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    client, server = ClientApp(), ServerApp()

    @client.train()
    def train_client(message: Message, context: Context) -> Message:
        model, shard = network(), digits()[0][int(context.node_config["partition-id"])]
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        train(model, shard, epochs)
        metrics = MetricRecord({"num-examples": len(shard[1])})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        model = network()

        def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
            model.load_state_dict(arrays.to_torch_state_dict())
            return MetricRecord({"accuracy": accuracy(model)})

        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
        strategy.start(grid, ArrayRecord(model.state_dict()), ROUNDS, evaluate_fn=evaluate)
        print(accuracy(model))

    # One CPU a client, so that Ray uses every core; Flower's default of two would halve its speed.
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"address": "local"}}
    run_simulation(server, client, CLIENTS, backend_config=backend)


if __name__ == "__main__":
    # By its module's name, so that Ray's workers import it and keep their cached data.
    import federation_peers

    federation_peers.stock_flower(int(sys.argv[1]))
