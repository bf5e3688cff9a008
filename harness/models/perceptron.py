"""A fully connected network."""

import math
from itertools import pairwise
from typing import Any

from pydantic import PositiveInt, field_validator
from torch import nn

from ..modalities.images.models.architecture import ImageArchitecture
from .architecture import MODELS


@MODELS.register("mlp")
class MLP(ImageArchitecture):
    """The flattened image, a linear layer and a ReLU for each of `widths`, then a linear head."""

    widths: tuple[PositiveInt, ...] = (200, 200)

    @field_validator("widths", mode="before")
    @classmethod
    def _one_or_more(cls, widths: Any) -> Any:
        if isinstance(widths, str):
            return widths.split(",")
        return (widths,) if isinstance(widths, int) else widths

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        sizes = (math.prod(shape), *self.widths)
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(sizes):
            layers += [nn.Linear(before, after), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(sizes[-1], classes))
