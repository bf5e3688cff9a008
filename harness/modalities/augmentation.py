"""The seam for random changes to the examples that a client trains on."""

from abc import abstractmethod

import torch

from ..core.registry import Component, Registry
from .examples import Examples


class Augmentation(Component):
    """Changes each example by itself, so that DP-SGD's bound on one example still holds."""

    @abstractmethod
    def apply(self, examples: Examples, generator: torch.Generator) -> Examples:
        """Raises an `InputError` for examples of a kind that it does not know."""


AUGMENTATIONS: Registry[Augmentation] = Registry(
    "augmentation", Augmentation, built_in="harness.modalities.images.augmentation"
)
