"""Models for whole graphs."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import nn

from ....core.errors import InputError
from ....core.memory import check_memory
from ....models.architecture import MODELS, Architecture
from ....models.sizes import TRAINING_COPIES
from ...inputs import Inputs
from .inputs import GraphBatchInput


@MODELS.register("pooled-gat")
class PooledGraphAttention(Architecture):
    """Graph attention layers, pooled over each graph's nodes.

    Attention also sees the edges' features, and a linear head follows the pooling.

    Args:
        hidden: Units of one head. Each layer concatenates its heads.
        heads: Heads of each layer.
        layers: How many there are.
        pooling: Only "sum" tells the head how large a graph is.
    """

    hidden: PositiveInt = 8
    heads: PositiveInt = 4
    layers: Annotated[int, Field(gt=0, le=100)] = 2
    pooling: Literal["sum", "mean", "max"] = "sum"

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        if not isinstance(inputs, GraphBatchInput):
            raise InputError("The model 'pooled-gat' takes whole graphs: the dataset 'graphs'.")
        width = self.hidden * self.heads
        taken = inputs.num_features + self.layers * (width + inputs.num_edge_features) + classes
        check_memory(
            TRAINING_COPIES * 4 * width * taken,
            "Training this pooled GAT",
            f"Lower hidden ({self.hidden}), heads ({self.heads}) or layers ({self.layers}).",
        )
        from .pooled_gat import PooledGAT  # PyG is slow to import.

        edge_dim = inputs.num_edge_features or None
        return PooledGAT(inputs.num_features, edge_dim, classes, **dict(self))
