"""Targets for blended examples, which any loss can take."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meta.params import LossFunction


@dataclass(frozen=True, eq=False)
class MixedTargets:
    """Stands for `weight * loss(outputs, first) + (1 - weight) * loss(outputs, second)`.

    For cross-entropy and squared error, that has the gradient of the loss on the blended target.
    """

    first: Any
    second: Any
    weight: float

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: Any) -> "MixedTargets":
        return MixedTargets(self.first[index], self.second[index], self.weight)


def taking_mixed_targets(loss_fn: LossFunction) -> LossFunction:
    def loss(outputs: Any, targets: Any) -> Tensor:
        if not isinstance(targets, MixedTargets):
            return loss_fn(outputs, targets)
        first, second = loss(outputs, targets.first), loss(outputs, targets.second)
        return targets.weight * first + (1 - targets.weight) * second

    return loss
