"""A model's loss and metrics on some examples."""

import torch
from torch import nn

from ..core.float64 import float64_on_cpu
from ..modalities.examples import Examples
from ..models.state import in_eval_mode
from .task import Task, widened


@torch.no_grad()
def evaluate(
    model: nn.Module, task: Task, examples: Examples, device: torch.device
) -> dict[str, float]:
    """The task's metrics and `loss`, in eval mode. Each submodule gets its own mode back."""
    batches = (examples.subset(cut).to(device).batch() for cut in examples.evaluation_batches())
    with in_eval_mode(model), float64_on_cpu(device):
        scores = task.scores((widened(model(inputs)), targets) for inputs, targets in batches)
    return {name: float(value) for name, value in scores.items()}
