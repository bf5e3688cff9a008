"""The Vision Transformer of Dosovitskiy et al., 2021, at a size for small images."""

from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import pad

from ....models.architecture import MODELS
from .architecture import ImageArchitecture


@MODELS.register("vit")
class ViT(ImageArchitecture):
    """A Vision Transformer (Dosovitskiy et al., 2021), at a size for small images.

    It has pre-norm blocks, a class token and learnt position embeddings. An image is padded with
    zeros to whole patches.

    Args:
        patch: The side of a square patch, in pixels.
        width: The size of each token's embedding. The default is ViT-Tiny's.
        depth: The number of blocks.
        heads: The attention heads of each block. They must divide `width`.
    """

    patch: PositiveInt = 4
    width: PositiveInt = 192
    depth: PositiveInt = 4
    heads: PositiveInt = 3

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}.")
        return self

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        return _Network(self, shape, classes)


class _Network(nn.Module):
    def __init__(self, sizes: ViT, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        channels, rows, columns = shape
        patch, width = sizes.patch, sizes.width
        self.padding = 0, -columns % patch, 0, -rows % patch
        count = len(range(0, rows, patch)) * len(range(0, columns, patch))
        self.patches = nn.Conv2d(channels, width, patch, stride=patch)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + count, width))
        self.blocks = nn.Sequential(*(_block(width, sizes.heads) for _ in range(sizes.depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(pad(images, self.padding)).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], 1)
        return self.head(self.norm(self.blocks(tokens + self.positions)[:, 0]))


def _block(width: int, heads: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        width, heads, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
    )
