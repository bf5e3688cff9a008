"""Public descriptions of what a model takes. They say nothing of any one example."""

from abc import abstractmethod
from typing import Any, ClassVar

from torch import nn

from meta.params import LossFunction

from ..core.registry import Component, Registry


class Inputs(Component):
    """A kind of model input."""

    noun: ClassVar[str] = "example"
    coupling: ClassVar[str] = ""
    """Why DP-SGD does not bound what one of these examples changes, if it does not."""

    @property
    def known_count(self) -> int | None:
        """How many examples there are, unless that is private."""
        return None

    def with_count(self, count: int) -> "Inputs":
        """The same description for `count` examples, where their number is not private."""
        return self

    def factory_keywords(self) -> dict[str, Any]:
        """What a user's model factory may name among its arguments, to be sized for these."""
        return {}

    def callable(self, model: nn.Module) -> nn.Module:
        """`model`, made to take one batch of these and return its outputs. It may be changed.

        Its parameters keep their names, and a second call changes nothing more.
        """
        return model

    def cross_entropy_for(self, model: nn.Module) -> LossFunction:
        """The default loss, in the form that takes what `model` gives for these."""
        return nn.functional.cross_entropy

    @property
    @abstractmethod
    def example_shape(self) -> tuple[int, ...]:
        """Of the numbers that describe one example."""

    @abstractmethod
    def placeholder(self, count: int = 2) -> Any:
        """What a model can be called on: `count` examples of zeros."""


INPUTS = Registry("input description", Inputs, built_in="harness.modalities.built_in_models")
