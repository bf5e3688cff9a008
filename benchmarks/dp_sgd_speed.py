"""A DP-SGD client's epoch beside Opacus's, in its default mode and with ghost clipping.

OMP_NUM_THREADS=1 python benchmarks/dp_sgd_speed.py

Times are CPU time, so run it on one thread.

The contenders take five turns each, and the ratio is to the quicker of Opacus's two modes.
"""

import copy
import time
import warnings
from collections.abc import Callable

import torch
from opacus import PrivacyEngine
from timing import describe_machine, median_seconds, print_table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import harness
from harness.federation.federation import Federation

EXAMPLES, BATCH, RATE, CLIP, NOISE = 256, 64, 0.01, 1.0, 1.0
CASES = {
    "Fashion-MNIST, `mlp`": {"dataset": "fashion-mnist", "model": "mlp"},
    "Fashion-MNIST, `cnn`": {"dataset": "fashion-mnist", "model": "cnn"},
    "CIFAR-10, `fedavg-cnn`": {"dataset": "cifar10-jpeg", "model": "fedavg-cnn"},
}


def opacus_epoch(model: nn.Module, data: TensorDataset, mode: str) -> Callable[[], None]:
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *ghost, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), RATE),
        criterion=criterion,
        data_loader=DataLoader(data, BATCH),
        noise_multiplier=NOISE,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
    )
    loss_fn = ghost[0] if ghost else criterion

    def epoch() -> None:
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss_fn(model(inputs), targets).backward()
            optimizer.step()

    return epoch


def compare(name: str) -> list[str]:
    federation = Federation(harness.FederationConfig(**CASES[name], max_examples=EXAMPLES))
    examples, model = federation.draw(0, 1), federation.new_model()
    training = harness.LocalTraining(
        rule={"name": "dp-sgd", "clip": CLIP, "noise_multiplier": NOISE},
        optimizer={"learning_rate": RATE},
        batch_size=BATCH,
    )
    data = TensorDataset(*examples.batch())
    peers = {mode: opacus_epoch(copy.deepcopy(model), data, mode) for mode in ("hooks", "ghost")}
    contenders = peers | {"ours": lambda: training.run(model, examples)}
    times = median_seconds(contenders, rounds=5, clock=time.process_time)
    ratio = min(times[mode] for mode in peers) / times["ours"]
    return [name, *(f"{seconds * 1e3:.0f}" for seconds in times.values()), f"{ratio:.2f}"]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # Opacus says that its secure generator is off.
    print(describe_machine())
    header = ["", "Opacus, ms", "Ghost clipping, ms", "Ours, ms", "Times as fast as the better"]
    print_table("One epoch", header, [compare(name) for name in CASES])
