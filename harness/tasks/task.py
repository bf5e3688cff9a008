"""The seam for a loss and its metrics."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from meta.params import LossFunction

from ..core.errors import InputError
from ..core.registry import Component, Registry

IGNORED = -100
"""The class number of a row that has no label."""


class Task(Component):
    """The base class for what a model is trained to do: a loss, and the metrics that go with it.

    A subclass writes `loss`, and usually `metrics`, each of which becomes a key of a round's line.
    Its targets are real numbers unless it sets `has_classes = True`. To change part of a built-in
    task, extend that, as in `class Mine(TASKS["classification"])`. For a model that returns several
    outputs, such as scores and an auxiliary loss, take them apart in `loss` and override
    `predictions`.

    A task is itself a loss function, so it can be passed wherever one is asked for. An Observation
    records a task that is registered in `TASKS` by its name, so attacks replay the loss that was
    really used.

    Examples:
        >>> class Absolute(Task):
        ...     def loss(self, outputs, targets):
        ...         return (outputs.view_as(targets) - targets).abs().mean()
        >>> Absolute()(torch.ones(2, 1), torch.tensor([1.0, 4.0]))
        tensor(1.5000)
    """

    has_classes: ClassVar[bool] = False
    """Whether a target is one class number. Otherwise it is a real number, or a row of them."""
    per_token: ClassVar[bool] = False
    """Whether each token of a text has a target, so that a language model needs no new head."""
    errors: ClassVar[tuple[str, ...]] = ()
    """The metrics that are better when lower."""
    separable: ClassVar[bool] = False
    """Whether the loss is the mean of each example's own, so that batches can be padded and masked.
    A subclass with another loss does not inherit it."""

    @abstractmethod
    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        """The mean over a batch. `outputs` is whatever the model returns."""

    def predictions(self, outputs: Any) -> Tensor:
        """What `metrics` scores: a row for each example. Override it for a tuple of outputs."""
        return outputs

    def metrics(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        """Scores of a whole set of labelled examples, the most important first."""
        return {}

    def scores(self, batches: Iterable[tuple[Any, Tensor]]) -> dict[str, float]:
        """The metrics and `loss` of a whole set, from the outputs and targets of each batch.

        Override it where all the predictions would not fit in memory.
        """
        total, predictions, truths = 0.0, [], []
        for outputs, targets in batches:
            labelled = is_labelled(targets)
            total += float(self.loss(outputs, targets)) * int(labelled.sum())
            predictions.append(widened(self.predictions(outputs))[labelled].cpu())
            truths.append(targets[labelled].cpu())
        truth = torch.cat(truths)
        return self.metrics(torch.cat(predictions), truth) | {"loss": total / len(truth)}

    def traits(self, targets: Tensor) -> Tensor:
        """What a membership test keeps alike between members and the others, for each example."""
        return targets

    def output_size(self, targets: Tensor, class_names: Sequence[str]) -> int:
        """How many numbers the model gives for an example. Raises if the targets do not suit."""
        return len(class_names) if self.has_classes else targets[0].numel()

    def check_output_size(self, found: int, needed: int) -> None:
        """Raise if predictions of `found` numbers an example would silently be misread."""

    def fitted(self, public_targets: Tensor) -> Self:
        """With any setting that was left open, such as a scale, taken from public targets."""
        return self

    @property
    def loss_fn(self) -> LossFunction:
        """What clients minimise, and what their Observations record."""
        return self

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "loss" in vars(cls) and "separable" not in vars(cls):
            cls.separable = False

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        return self.loss(outputs, targets)


TASKS: Registry[Task] = Registry("task", Task)
"""The losses and their metrics, by the names that the setting `task` takes."""


def is_labelled(targets: Tensor) -> Tensor:
    """A mask of the rows. Only a class number can be `IGNORED`: -100.0 is an ordinary value."""
    if targets.is_floating_point() or targets.dim() > 1:
        return torch.ones(len(targets), dtype=torch.bool, device=targets.device)
    return targets != IGNORED


def widened(outputs: Any) -> Any:
    """A tensor in at least 32 bits, since a sum in 16 keeps only two or three digits."""
    is_narrow = isinstance(outputs, Tensor) and outputs.is_floating_point() and outputs.itemsize < 4
    return outputs.float() if is_narrow else outputs


def labelled_mean(losses: Tensor, targets: Tensor) -> Tensor:
    """The mean of each labelled row's losses. It masks, since `vmap` cannot select rows."""
    labelled = is_labelled(targets)
    return losses.reshape(len(targets), -1).mean(1).where(labelled, 0).sum() / labelled.sum()


def shaped_like(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Both in the targets' shape, so that (n, 1) and (n,) never broadcast, and in one dtype."""
    if len(outputs) != len(targets) or outputs.numel() != targets.numel():
        raise InputError(
            f"The model gives the shape {tuple(outputs.shape)} for targets of the shape "
            f"{tuple(targets.shape)}. It must give one number for each target."
        )
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return outputs.reshape(targets.shape).to(dtype), targets.to(dtype)


def check_class_numbers(task: Task, targets: Tensor) -> None:
    if targets.is_floating_point() or targets.dim() != 1:
        raise InputError(
            f"task: {TASKS.name_of(task)} needs one class for each example, and these targets are "
            f'{targets.dtype} of shape {tuple(targets.shape)}. Choose "regression" or "multilabel".'
        )
