"""The models and tasks that the MAML benchmark times."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import meta

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss_fn: Callable[[Tensor, Tensor], Tensor]
    support: Pair
    query: Pair
    lr: float
    steps: int

    def first_tasks(self, count: int) -> "Workload":
        support, query = ((x[:count], y[:count]) for x, y in (self.support, self.query))
        return replace(self, support=support, query=query)

    def to(self, device: torch.device) -> "Workload":
        support, query = ((x.to(device), y.to(device)) for x, y in (self.support, self.query))
        return replace(self, model=self.model.to(device), support=support, query=query)

    def maml(self, compile: bool = False) -> meta.MAML:
        return meta.MAML(self.model, self.loss_fn, lr=self.lr, steps=self.steps, compile=compile)


class OwnMLP(nn.Module):
    """The same network with a `forward` of its own, which `meta` must copy and guard."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(1, 40), nn.Linear(40, 40), nn.Linear(40, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(torch.relu(self.second(torch.relu(self.first(x)))))


def sequential_mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(1, 40), nn.ReLU(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 1)
    )


def sinusoids(
    network: Callable[[], nn.Module] = sequential_mlp, dtype: torch.dtype = torch.float32
) -> Workload:
    """25 tasks of 10 support and 10 query points, on a 1-40-40-1 MLP."""
    torch.manual_seed(0)
    model = network().to(dtype)
    amplitude, phase = 0.1 + 4.9 * torch.rand(25, 1, 1), torch.pi * torch.rand(25, 1, 1)
    points = 10 * torch.rand(2, 25, 10, 1, dtype=dtype) - 5
    support, query = ((x, amplitude * (x + phase).sin()) for x in points)
    return Workload(model, F.mse_loss, support, query, lr=0.01, steps=1)


def conv4(
    tasks: int, steps: int, pooling: bool, queries: int = 5, dtype: torch.dtype = torch.float32
) -> Workload:
    """5-way 1-shot tasks on 28x28 images, with `queries` for each class, on a 64-wide Conv-4."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for channels in (1, 64, 64, 64):
        layers += [
            nn.Conv2d(channels, 64, 3, stride=1 if pooling else 2, padding=1),
            # With no running statistics, the peers have no buffers to copy for each task.
            nn.BatchNorm2d(64, track_running_stats=False),
            nn.ReLU(),
            *([nn.MaxPool2d(2)] if pooling else []),
        ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 if pooling else 256, 5)).to(dtype)
    support, query = (
        (torch.rand(tasks, 5 * shots, 1, 28, 28, dtype=dtype), torch.arange(5).repeat(tasks, shots))
        for shots in (1, queries)
    )
    return Workload(model, F.cross_entropy, support, query, lr=0.1, steps=steps)


def cifar_cnn() -> nn.Module:
    """A small CNN in eval mode, as gradient inversion attacks it."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in ((3, 32), (32, 64), (64, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)).eval()
