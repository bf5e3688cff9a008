"""Zhu, Liu and Han, "Deep Leakage from Gradients", 2019."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from meta import Params

from ...privacy.distortion import Distortion
from .defence import DEFENCES, Defence

Sparsity = Annotated[float, Field(gt=0, lt=1)]


@DEFENCES.register("prune")
class Prune(Defence):
    """In each tensor of the update, set the fraction `sparsity` of smallest magnitude to zero.

    It guarantees nothing, though an epsilon from DP-SGD still holds. The message does not get
    shorter; for that, use the compressor `topk`. The paper prunes a gradient, which is the same for
    a client that takes one step of SGD.

    Args:
        sparsity: The fraction of each tensor's entries that becomes zero.

    Zhu, Liu and Han, "Deep Leakage from Gradients", 2019.
    """

    sparsity: Sparsity = 0.9

    def apply(self, update: Params, generator: torch.Generator) -> Params:
        return {n: t.masked_fill(lowest(t.abs(), self.sparsity), 0) for n, t in update.items()}

    def distortion(self) -> Distortion:
        return Distortion(masked=True, keeps_largest=True)


def lowest(scores: Tensor, fraction: float) -> Tensor:
    """A mask of that fraction of the entries, rounded down."""
    flat = scores.detach().flatten()
    # The slack undoes rounding in the product: in floats, 0.29 * 100 is below 29.
    count = math.floor(fraction * len(flat) * (1 + 1e-15))
    places = flat.topk(count, largest=False, sorted=False).indices
    return torch.zeros_like(flat, dtype=torch.bool).index_fill(0, places, True).view(scores.shape)
