"""Regression onto sine waves of unknown amplitude and phase."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.core.randomness import torch_stream
from meta import MetaLearner

from ..tasks import TASK_SOURCES, Pair, Split, Tasks, TaskShape, TaskSource

_REACH = 5.0


@TASK_SOURCES.register("sinusoids")
class Sinusoids(TaskSource):
    """`y = A sin(x - φ)`, with A in [0.1, 5], φ in [0, π] and x in [-5, 5].

    Finn, Abbeel and Levine, "Model-Agnostic Meta-Learning", 2017.
    """

    def load(self, root: Path, shape: TaskShape) -> Tasks:
        return _Waves(shape)


class _Waves(Tasks):
    input_shape = (1,)
    outputs = 1

    def __init__(self, shape: TaskShape) -> None:
        self._shape = shape

    def sample(self, split: Split, count: int, generator: torch.Generator) -> tuple[Pair, Pair]:
        shots = self._shape.shots
        amplitude = torch.empty(count, 1, 1).uniform_(0.1, 5, generator=generator)
        phase = torch.empty(count, 1, 1).uniform_(0, math.pi, generator=generator)
        x = torch.empty(count, shots + self._shape.queries_in(split), 1)
        x.uniform_(-_REACH, _REACH, generator=generator)
        y = amplitude * torch.sin(x - phase)
        return (x[:, :shots], y[:, :shots]), (x[:, shots:], y[:, shots:])

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs, targets)

    def scores(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": (outputs - targets).square().mean((1, 2))}

    def facts(self, learner: MetaLearner) -> dict[str, Any]:
        """The fit to one wave, the same in every run so that pictures can be compared."""
        device = next(learner.parameters()).device
        generator = torch_stream(0, "example wave")
        x = torch.empty(1, self._shape.shots, 1).uniform_(-_REACH, _REACH, generator=generator)
        grid = torch.linspace(-_REACH, _REACH, 101).view(1, -1, 1)
        y, truth = (4 * torch.sin(points - 0.5) for points in (x, grid))
        support = x.to(device), y.to(device)
        curves = {
            "x": grid,
            "truth": truth,
            "support_x": x,
            "support_y": y,
            "before": learner.predict(support, grid.to(device), steps=0),
            "after": learner.predict(support, grid.to(device)),
        }
        if not curves["after"].isfinite().all():
            return {}
        return {"fit": {name: values.flatten().tolist() for name, values in curves.items()}}
