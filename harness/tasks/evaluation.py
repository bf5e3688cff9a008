"""A model's loss and metrics on some examples."""

import torch
from torch import Tensor, nn

from ..modalities.examples import Examples
from ..models.state import in_eval_mode
from .task import Task, is_labelled


@torch.no_grad()
def evaluate(
    model: nn.Module, task: Task, examples: Examples, device: torch.device
) -> dict[str, float]:
    """The task's metrics and `loss`, in eval mode. Each submodule gets its own mode back."""
    total, predictions, truths = 0.0, [], []
    with in_eval_mode(model):
        for index in examples.evaluation_batches():
            inputs, targets = examples.subset(index).to(device).batch()
            outputs, labelled = model(inputs), is_labelled(targets)
            if isinstance(outputs, Tensor):
                outputs = _widened(outputs)
            total += float(task.loss(outputs, targets)) * int(labelled.sum())
            predictions.append(_widened(task.predictions(outputs))[labelled].cpu())
            truths.append(targets[labelled].cpu())
    metrics = task.metrics(torch.cat(predictions), torch.cat(truths))
    return {name: float(value) for name, value in metrics.items()} | {"loss": total / len(examples)}


def _widened(tensor: Tensor) -> Tensor:
    """A sum in 16 bits keeps only two or three digits."""
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
