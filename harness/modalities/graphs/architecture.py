"""Models that classify the nodes of a graph."""

from typing import Annotated

from pydantic import Field, PositiveInt
from torch import nn

from ...core.errors import InputError
from ...models.architecture import MODELS, Architecture
from ..inputs import Inputs
from .inputs import GraphInput

_Share = Annotated[float, Field(ge=0, lt=1)]


@MODELS.register("gat")
class GraphAttention(Architecture):
    """Two graph attention layers. The settings are those of `harness.GAT`."""

    hidden: PositiveInt = 8
    heads: PositiveInt = 8
    negative_slope: float = 0.2
    dropout: _Share = 0.4
    feature_dropout: _Share = 0.0

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        if not isinstance(inputs, GraphInput):
            raise InputError("The model 'gat' takes a graph, and this dataset is not one.")
        from .gat import GAT  # PyG is slow to import.

        return GAT(inputs.num_features, classes, **dict(self))
