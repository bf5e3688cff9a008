"""Go on with gradient matching from images that were rebuilt from their separated features."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from harness.observation import Observation

from ..attack import Attack, Budget, Reconstruction
from ..distortion import distortion_of
from ..informed import informed
from ..layers.reading import Reading
from ..replay import known_differences
from ..steps import step_count
from .errors import errors_under
from .head_reading import HeadReading
from .matching import GradientMatching
from .matching.problem import Problem
from .matching.search import Pace, State

_STEP_SIZE = 0.015
"""The usual one would throw the start away."""


def onward(
    observation: Observation, matching: Attack, reading: Reading, start: Reconstruction
) -> Attack:
    """`matching` from `start`, if the features give each example's errors exactly."""
    # A mask of another layer leaves this one's features as they were.
    declared = replace(distortion_of(observation), masked=False)
    is_exact = declared.exact and not known_differences(informed(observation))
    is_exact &= step_count(observation) == 1 and len(reading.split) == len(start.inputs)
    if not (is_exact and isinstance(matching, GradientMatching)):
        return matching
    layer, like = reading.layer, next(observation.model.parameters())
    features = reading.split.features[:, :-1]
    outputs, _ = layer.backward_at(start.inputs, features)
    errors = errors_under(observation.loss_fn, outputs, start.labels.to(like.device))
    known = HeadReading(layer.names[0], features.to(like), errors, reading.split.errors.to(like))
    settings = matching.model_dump() | {"step_size": _STEP_SIZE}
    return _Onward(**settings, pixels=start.inputs, known=known)


class _Onward(GradientMatching):
    """Holds the errors, and matches the layer's features beside the other layers' gradients."""

    pixels: Tensor
    known: HeadReading

    def problem(self, observation: Observation) -> Problem:
        return _Known(informed(observation), self.known)

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        states = super().search(problem, pace, generator)
        first = next(states)
        first.guess.pixels.copy_(self.pixels[: problem.inputs.count])
        yield first
        yield from states

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        return replace(super().run(observation, budget, seed), method="matching")


class _Known(Problem):
    def __init__(self, observation: Observation, known: HeadReading) -> None:
        super().__init__(observation)
        self._known = known

    @cached_property
    def head(self) -> HeadReading | None:
        """For lack of time, a search may attempt only some of the images."""
        return self._known if self.inputs.count == len(self._known.errors) else None
