"""The federations, trained models and channels of the membership benchmark."""

import functools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import harness
import scenarios
from harness.data.dataset import data_root
from harness.federation.federation import Federation

EPOCHS, BATCH = 8, 64


def dense_cnn() -> nn.Module:
    """The FedAvg paper's CNN at half its width."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(2048, 256), nn.ReLU(), nn.Linear(256, 10)),
    )


_CIFAR = {
    "dataset": data_root() / "cifar10-jpeg",
    "clients": 20,
    "training": {"batch_size": 32, "optimizer": {"optimizer": "sgd", "learning_rate": 0.02}},
}
_ADULT = {"name": "table", "path": "adult/adult.data", "test": "adult/adult.test", "target": -1}
FEDERATIONS: dict[str, dict[str, Any]] = {
    "dense-cnn": _CIFAR | {"model": dense_cnn},
    "cnn": _CIFAR,
    "convnet": _CIFAR | {"model": {"name": "convnet", "width": 8}},
    "adult": {"dataset": _ADULT, "clients": 65, "clients_per_round": 10},
    "cora": {"dataset": {"name": "cora", "labels": "all"}, "clients": 10},
    "cora-standard": {"dataset": "cora", "clients": 10},
}


@dataclass(frozen=True)
class Case:
    federation: str
    channel: dict[str, Any] = field(default_factory=dict)
    summed: int = 1
    is_control: bool = False


_TOP = {"compressor": {"name": "topk", "ratio": 0.1}}
CASES = {
    "dense-cnn": Case("dense-cnn"),
    "dense-cnn-top-10": Case("dense-cnn", _TOP),
    "dense-cnn-sign": Case("dense-cnn", {"compressor": "sign"}),
    "dense-cnn-sum-of-10": Case("dense-cnn", summed=10),
    "dense-cnn-no-members": Case("dense-cnn", is_control=True),
    "cnn": Case("cnn"),
    "convnet": Case("convnet"),
    "adult": Case("adult"),
    "cora": Case("cora"),
    "cora-standard": Case("cora-standard"),
    "cora-top-10": Case("cora", _TOP),
    "cora-noise": Case("cora", {"defences": [{"name": "noise", "std": 100}]}),
}


@dataclass(frozen=True)
class Models:
    """Trains each federation's model once, and keeps its weights in `folder`."""

    folder: Path

    def of(self, case: Case) -> tuple[Federation, nn.Module]:
        federation, file = _federation(case.federation), self.folder / f"{case.federation}.weights"
        if not file.exists():
            is_cifar = federation.data.inputs.noun == "image"
            self.folder.mkdir(parents=True, exist_ok=True)
            save_file((_central if is_cifar else _federated)(federation), file)
        model = federation.new_model()
        model.load_state_dict(load_file(file))
        return federation, model


@functools.cache
def _federation(name: str) -> Federation:
    return Federation(harness.FederationConfig(**FEDERATIONS[name], evaluate_every=1000))


def _federated(federation: Federation) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as out:
        scenarios.federate(federation.config, out)
        return load_file(Path(out) / "model.safetensors")


def _central(federation: Federation) -> dict[str, torch.Tensor]:
    """On the examples of all clients."""
    model, generator = federation.new_model(), torch.Generator().manual_seed(0)
    examples = federation.data.shard(torch.arange(len(federation.data.row_labels)))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.02 if epoch < 0.75 * EPOCHS else 0.004
        for rows in torch.randperm(len(examples), generator=generator).split(BATCH):
            inputs, targets = examples.batch(rows)
            optimizer.zero_grad()
            federation.task(model(inputs), targets).backward()
            optimizer.step()
    return model.state_dict()
