"""A fully connected network."""

import math
from itertools import pairwise
from typing import Any

import torch
from pydantic import PositiveInt, field_validator
from torch import Tensor, nn

from ..core.errors import InputError
from ..modalities.inputs import Inputs
from .architecture import MODELS, Architecture


@MODELS.register("mlp")
class MLP(Architecture):
    """The flattened example, a linear layer and a ReLU for each of `widths`, then a linear head."""

    widths: tuple[PositiveInt, ...] = (200, 200)

    @field_validator("widths", mode="before")
    @classmethod
    def _one_or_more(cls, widths: Any) -> Any:
        if isinstance(widths, str):
            return widths.split(",")
        return (widths,) if isinstance(widths, int) else widths

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        with torch.device("cpu"):  # The build may be a rehearsal, on tensors that hold no values.
            example = inputs.placeholder(1)
        if not (isinstance(example, Tensor) and example.is_floating_point()):
            raise InputError("The model 'mlp' takes images or rows of numbers, and these are not.")
        sizes = (math.prod(inputs.example_shape), *self.widths)
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(sizes):
            layers += [nn.Linear(before, after), nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(sizes[-1], classes))
