"""Run defences' batch and gradient stages inside a training step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from meta import Params
from meta.params import Batch, LossFunction

from ..channel.defences import DEFENCES, TRAINING_STAGES, Defence, Step
from ..core.randomness import torch_stream
from ..modalities.examples import Examples, Index
from ..modalities.inputs import Inputs
from .rules import StepGradient


def check_defences(defences: Sequence[Defence], model: nn.Module, examples: Examples) -> None:
    for defence in defences:
        if defence.overrides("check_model"):
            defence.check_model(model, examples.description())


def idle_defences(defences: Sequence[Defence], batch_size: int) -> list[str]:
    """A warning for each that does nothing to such batches."""
    return [
        f"The defence {DEFENCES.name_of(defence)!r} does nothing to a batch of fewer than "
        f"{defence.fewest_examples} examples, and here they have at most {batch_size}."
        for defence in defences
        if batch_size < defence.fewest_examples
    ]


def defended(
    rule: StepGradient,
    defences: Sequence[Defence],
    model: nn.Module,
    loss_fn: LossFunction,
    generator: torch.Generator | None,
) -> StepGradient:
    """`rule` on defended batches, with its gradient defended in turn.

    Without the client's `generator`, as in a replay, the draws are the same in every call.
    """
    stages = [defence for defence in defences if defence.overrides(*TRAINING_STAGES)]
    if not stages:
        return rule
    draws = generator or torch_stream(0, "replayed defences")

    def step(params: Params, examples: Examples) -> Params:
        if not len(examples):  # A Poisson sample can be empty.
            return rule(params, examples)
        examples = _DefendedExamples(examples, stages, draws)
        gradient = rule(params, examples)
        for defence in stages:
            if defence.overrides("defend_gradient"):
                seen = Step(model, params, *examples.batch(), loss_fn, draws)
                gradient = defence.defend_gradient(gradient, seen)
        return gradient

    return step


@dataclass(frozen=True, eq=False)
class _DefendedExamples(Examples):
    """Each batch that a rule cuts from these passes through the defences."""

    examples: Examples
    defences: Sequence[Defence]
    generator: torch.Generator

    @property
    def labels(self) -> Tensor:  # type: ignore[override]
        return self.examples.labels

    def __len__(self) -> int:
        return len(self.examples)

    def subset(self, index: Index) -> "_DefendedExamples":
        return replace(self, examples=self.examples.subset(index))

    def batch(self, index: Index = slice(None)) -> Batch:
        is_whole = isinstance(index, slice) and index == slice(None)
        return self._whole if is_whole else self.subset(index)._whole

    @cached_property
    def _whole(self) -> Batch:
        """Drawn once, so that the gradient stage sees the batch that the gradient is of."""
        inputs, targets = self.examples.batch()
        for defence in self.defences:
            inputs, targets = defence.defend_batch(inputs, targets, self.generator)
        return inputs, targets

    def to(self, device: torch.device) -> "_DefendedExamples":
        return replace(self, examples=self.examples.to(device))

    def description(self) -> Inputs:
        return self.examples.description()

    def truth(self) -> Params:
        return self.examples.truth()
