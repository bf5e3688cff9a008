"""What matching optimises, and the steps that it takes."""

import math
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor


class Targets(Enum):
    """What a guess holds for each example beside its pixels."""

    LABELS = auto()
    """What the client's loss takes."""
    OUTPUT_GRADIENTS = auto()
    """That loss's gradient by the model's outputs: the errors of backpropagation."""


class Guess(NamedTuple):
    """The unknowns. Searches change them in place.

    Attributes:
        pixels: In [0, 1].
        targets: Each example's label, or the output gradient that stands for it.
        surrogate: For SME, the logit of how far along the update its gradient is taken, and the
            logarithm of that gradient's gain.
    """

    pixels: Tensor
    targets: Tensor
    surrogate: Tensor

    def copy(self) -> "Guess":
        return Guess(*(tensor.detach().clone() for tensor in self))

    def is_finite(self) -> bool:
        return all(bool(tensor.isfinite().all()) for tensor in self)


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
