"""Language modelling."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..core.errors import InputError
from .task import IGNORED, TASKS, Task


@TASKS.register("next-token")
class NextToken(Task):
    """Cross-entropy of each token's successor, as a mean over the tokens that have one.

    The model gives [count, longest, vocabulary]. The targets are [count, longest], already shifted,
    with -100 where nothing follows. Its metrics are `perplexity` and `accuracy`, both over tokens.
    """

    per_token = True
    errors = ("perplexity",)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return _mean_surprise(outputs, targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        right = int((predictions.argmax(-1) == targets).sum())
        return {
            "perplexity": float(_mean_surprise(predictions, targets).double().exp()),
            "accuracy": right / max(int((targets != IGNORED).sum()), 1),
        }

    def scores(self, batches: Iterable[tuple[Any, Tensor]]) -> dict[str, float]:
        """Means over all tokens, from one batch's logits at a time. Perplexity's is geometric."""
        rows, counts = [], []
        for outputs, targets in batches:
            loss = float(self.loss(outputs, targets))
            rows.append(self.metrics(self.predictions(outputs), targets) | {"loss": loss})
            counts.append(int((targets != IGNORED).sum()))
        shares = torch.tensor(counts, dtype=torch.float64) / sum(counts)
        columns = {name: shares.new_tensor([row[name] for row in rows]) for name in rows[0]}
        return {
            name: float((shares @ values.log()).exp() if name == "perplexity" else shares @ values)
            for name, values in columns.items()
        }

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        if targets.is_floating_point() or targets.dim() != 2:
            raise InputError("task: next-token needs a dataset of texts, without a target.")
        return int(targets.max()) + 1

    def traits(self, targets: Tensor) -> Tensor:
        return (targets != IGNORED).sum(1)


def _mean_surprise(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.shape[:-1] != targets.shape or targets.dim() != 2:
        raise InputError(
            f"next-token needs scores of the shape [count, longest, vocabulary] for targets of the "
            f"shape [count, longest]. These are {list(logits.shape)} and {list(targets.shape)}."
        )
    wide = logits.flatten(0, 1).to(torch.promote_types(logits.dtype, torch.float32))
    total = cross_entropy(wide, targets.flatten(), reduction="sum")
    return total / (targets != IGNORED).sum().clamp(min=1)
