"""Clients that work against the federation."""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from meta import Params

from ..core.registry import Component, Registry, SettingError
from ..modalities.examples import Examples
from ..tasks.task import Task


class Byzantine(Component):
    """What the share `fraction` of the clients does, in every round that they take part in."""

    fraction: Annotated[float, Field(gt=0, le=1)] = 0.2

    def choose(self, clients: np.ndarray, task: Task, rng: np.random.Generator) -> frozenset[int]:
        count = round(self.fraction * len(clients))
        if not count:
            raise SettingError(
                "byzantine.fraction", f"{self.fraction:g} of {len(clients)} clients is none."
            )
        return frozenset(rng.choice(clients, count, replace=False).tolist())

    def corrupt_examples(self, examples: Examples, classes: int) -> Examples:
        return examples

    def corrupt_update(self, update: Params) -> Params:
        """It then goes through the channel like any other."""
        return update


BYZANTINE: Registry[Byzantine] = Registry("Byzantine behaviour", Byzantine)


@BYZANTINE.register("label-flip")
class LabelFlip(Byzantine):
    """Train with class `c` relabelled as `classes - 1 - c`.

    Args:
        fraction: The share of the clients that do so, in every round that they take part in.
    """

    def choose(self, clients: np.ndarray, task: Task, rng: np.random.Generator) -> frozenset[int]:
        if not task.has_classes:
            raise SettingError("byzantine", "label-flip needs a task with classes.")
        return super().choose(clients, task, rng)

    def corrupt_examples(self, examples: Examples, classes: int) -> Examples:
        return replace(examples, labels=classes - 1 - examples.labels)  # type: ignore[type-var]


@BYZANTINE.register("sign-flip")
class SignFlip(Byzantine):
    """Send the update times `-factor`.

    Args:
        fraction: The share of the clients that do so, in every round that they take part in.
        factor: How much larger the reversed update is than the true one.
    """

    factor: PositiveFloat = 1.0

    def corrupt_update(self, update: Params) -> Params:
        return {name: -self.factor * tensor for name, tensor in update.items()}


@BYZANTINE.register("scale")
class Scale(Byzantine):
    """Send the update times `factor`.

    Args:
        fraction: The share of the clients that do so, in every round that they take part in.
        factor: How much larger the update is than the true one.
    """

    factor: PositiveFloat = 10.0

    def corrupt_update(self, update: Params) -> Params:
        return {name: self.factor * tensor for name, tensor in update.items()}
