"""One class out of several."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import cross_entropy

from meta.params import LossFunction

from ..core.errors import InputError
from .task import TASKS, Task, check_class_numbers

MAX_ASSUMED_CLASSES = 50
"""More whole numbers than this may well be amounts, such as ages."""


@TASKS.register("classification")
class Classification(Task):
    """Cross-entropy over a score for each class. Its metric is `accuracy`.

    If you named no task, more than 50 classes that are all whole numbers draw a warning, since they
    may be amounts.
    """

    has_classes = True
    separable = True

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return cross_entropy(outputs, targets)

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        return {"accuracy": int((predictions.argmax(-1) == targets).sum()) / len(targets)}

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        check_class_numbers(self, targets)
        return len(class_names)

    def check_output_size(self, found: int, needed: int) -> None:
        if found < needed:
            hint = ' For one output and two classes, set task = "binary".' if found == 1 else ""
            raise InputError(
                f"it must return a score for each of {needed} classes, and returns {found}.{hint}"
            )

    @property
    def loss_fn(self) -> LossFunction:
        # Attacks know more about this one function, such as how it gives labels away.
        return cross_entropy if type(self).loss is Classification.loss else self


def doubts_about_classes(names: Sequence[str]) -> list[str]:
    """The warning, if any, for a user who named no task."""
    are_numbers = all(name.lstrip("-").removesuffix(".0").isdecimal() for name in names)
    if not are_numbers or len(names) <= MAX_ASSUMED_CLASSES:
        return []
    return [
        f"The targets are whole numbers, here taken for {len(names):,} classes. If they are "
        'amounts, set task = "regression". Setting task = "classification" ends this warning.'
    ]
