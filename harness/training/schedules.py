"""How the clients' learning rate changes from round to round."""

import math
from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from ..core.registry import Component, Registry


class RateSchedule(Component):
    """A factor on the learning rate."""

    uses_rounds: ClassVar[bool] = False
    """Whether it depends on the run's length, which a resume then cannot change."""

    @abstractmethod
    def factor(self, done: int, rounds: int) -> float:
        """After `done` of a run's `rounds`."""


RATE_SCHEDULES: Registry[RateSchedule] = Registry("rate schedule", RateSchedule)


@RATE_SCHEDULES.register("step")
class Step(RateSchedule):
    """Multiply the rate by `gamma` after each `every` rounds."""

    every: PositiveInt
    gamma: Annotated[float, Field(gt=0, le=1)] = 0.1

    def factor(self, done: int, rounds: int) -> float:
        return self.gamma ** (done // self.every)


@RATE_SCHEDULES.register("cosine")
class Cosine(RateSchedule):
    """Half a cosine wave over the run, from the full rate down to the share `final` of it."""

    uses_rounds = True
    final: Annotated[float, Field(ge=0, lt=1)] = 0.0

    def factor(self, done: int, rounds: int) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * done / rounds)) / 2
