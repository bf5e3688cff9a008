"""Real numbers."""

import math
from collections.abc import Sequence
from typing import Any, Self

from pydantic import PositiveFloat, field_validator
from torch import Tensor

from ..core.errors import InputError
from .task import TASKS, Task, is_labelled, labelled_mean, shaped_like


@TASKS.register("regression")
class Regression(Task):
    """Squared error of `(target - mean) / std`, which is what the model learns to give.

    Its metrics, `rmse`, `mae` and `r2`, are in the target's own units. The trained model gives
    scaled values, and a run's `provenance.json` has the scale under `task`.

    Args:
        mean: One number, or one for each target. By default a federation takes it from its public
            test set, and elsewhere it is 0.
        std: Likewise, and elsewhere 1.
    """

    errors = ("rmse", "mae")
    separable = True

    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        return (value,) if isinstance(value, int | float) else value

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        scaled, truth = shaped_like(outputs, targets)
        mean, std = self._scale(truth)
        return labelled_mean((scaled - (truth - mean) / std).square(), targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        scaled, truth = shaped_like(predictions.double(), targets)
        errors = self.unscaled(scaled) - truth
        squared, spread = errors.square().mean(0), truth.var(0, correction=0)
        return {
            "rmse": math.sqrt(squared.mean()),
            "mae": float(errors.abs().mean()),
            "r2": float((1 - squared / spread).mean()),
        }

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        named = [name for number, name in enumerate(class_names) if name != str(number)]
        if named and not targets.is_floating_point():
            raise InputError(
                f"task: regression needs numbers, and these are classes such as {named[0]!r}."
            )
        if targets.dim() > 2 or not targets.isfinite().all():
            raise InputError("task: regression needs a finite number, or a row of them, a target.")
        size = targets[0].numel()
        for key, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, size):
                raise InputError(f"task.{key}: {len(values)} values for {size} targets.")
        return size

    def fitted(self, public_targets: Tensor) -> Self:
        values = public_targets[is_labelled(public_targets)].double()
        values = values.reshape(len(values), -1)
        std = values.std(0, correction=0)
        scale = {
            "mean": self.mean or tuple(values.mean(0).tolist()),
            "std": self.std or tuple(std.where(std > 0, 1).tolist()),
        }
        return self.model_copy(update=scale)

    def unscaled(self, outputs: Tensor) -> Tensor:
        """The model's outputs in the targets' own units."""
        mean, std = self._scale(outputs)
        return outputs * std + mean

    def _scale(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.mean or 0.0), like.new_tensor(self.std or 1.0)
