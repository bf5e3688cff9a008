"""Several labels, each present or absent."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..core.errors import InputError
from .task import TASKS, Task, shaped_like


@TASKS.register("multilabel")
class Multilabel(Task):
    """Binary cross-entropy on a logit for each label. A target is a row of zeros and ones.

    Its metrics are `f1`, taken over all labels at once, and `accuracy`, the share of them right.
    """

    separable = True

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(*shaped_like(outputs, targets))

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        logits, truth = shaped_like(predictions, targets)
        found, present = logits > 0, truth > 0
        return {
            "f1": 2 * int((found & present).sum()) / max(int(found.sum() + present.sum()), 1),
            "accuracy": int((found == present).sum()) / truth.numel(),
        }

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        if targets.dim() != 2 or not ((targets == 0) | (targets == 1)).all():
            raise InputError(
                "task: multilabel needs a row of zeros and ones for each example. In a table, "
                "give a list of such columns as the target."
            )
        return targets.shape[1]
