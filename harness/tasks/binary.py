"""Two classes, from one output."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..core.errors import InputError
from .task import TASKS, Task, check_class_numbers, labelled_mean, shaped_like


@TASKS.register("binary")
class Binary(Task):
    """Binary cross-entropy on one logit, which stands for the second class.

    Its metrics are `accuracy`, and `auc`, the area under the ROC curve.
    """

    has_classes = True
    separable = True

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        losses = binary_cross_entropy_with_logits(*shaped_like(outputs, targets), reduction="none")
        return labelled_mean(losses, targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        from sklearn.metrics import roc_auc_score  # Slow to import.

        logits, truth = shaped_like(predictions, targets)
        has_curve = len(truth.unique()) == 2 and logits.isfinite().all()
        return {
            "accuracy": int(((logits > 0) == truth).sum()) / len(truth),
            "auc": float(roc_auc_score(truth, logits)) if has_curve else math.nan,
        }

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        check_class_numbers(self, targets)
        if len(class_names) != 2:
            raise InputError(f"task: binary needs two classes, and there are {len(class_names)}.")
        return 1
