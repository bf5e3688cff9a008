"""What an attack on one layer must know of a kind of data whose examples are tensors."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import singledispatch
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.examples import Examples
from harness.modalities.inputs import Inputs
from harness.observation import Observation

from ..attack import Attack, Budget, Reconstruction

if TYPE_CHECKING:
    from .reading import Reading

Described = TypeVar("Described", bound=Inputs)


@dataclass(frozen=True)
class Domain(ABC, Generic[Described]):
    """The values that examples can have, in the units of a `Reconstruction`."""

    inputs: Described
    fewest_features: ClassVar[float] = math.inf
    """For each value of an example, from which `from_features` is worth trying."""

    @property
    def count(self) -> int:
        return self.inputs.known_count or 1

    @abstractmethod
    def examples(self, values: Tensor, labels: Tensor) -> Examples: ...

    @abstractmethod
    def projected(self, values: Tensor) -> Tensor:
        """The nearest possible examples."""

    @abstractmethod
    def is_possible(self, values: Tensor) -> bool:
        """Whether they are possible examples, but for rounding."""

    @abstractmethod
    def is_unmixed(self, values: Tensor) -> bool:
        """Whether they lie on a grid that mixtures of real examples would miss."""

    @abstractmethod
    def check_size(self, observation: Observation) -> None:
        """Raise `InputError` if an attack would not fit in memory."""

    def scales_onto_grid(self, values: Tensor, origin: Tensor) -> Tensor:
        """For each example, a factor near 1 that stretches it about `origin` onto that grid."""
        return values.new_ones(len(values))

    def from_features(
        self, model: nn.Module, layer: str, features: Tensor, budget: Budget, iterations: int
    ) -> tuple[Tensor, bool]:
        """The examples for which `layer` takes these rows, and whether Ctrl-C cut that short."""
        raise InputError(
            f"The layer {layer!r} does not take the {self.inputs.noun} itself, and only images "
            "are rebuilt from features."
        )

    def onward(
        self, observation: Observation, matching: Attack, reading: "Reading", start: Reconstruction
    ) -> Attack:
        """`matching`, made to go on from the examples that `reading` gave, where it can."""
        return matching

    def model_inputs(self, values: Tensor) -> Tensor:
        return self.examples(values, values.new_zeros(len(values))).batch()[0]


@singledispatch
def domain_of(inputs: Inputs) -> Domain:
    """A modality registers its `Domain` here, for the class of its `Inputs`."""
    raise InputError("The closed form rebuilds images and rows, and this model takes neither.")
