"""The networks that are meta-trained."""

import math
from abc import abstractmethod
from itertools import pairwise
from typing import ClassVar

from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.core.registry import Component, Registry


class Network(Component):
    """Builds a model for one example's shape and a number of outputs."""

    has_batch_norm: ClassVar[bool] = False

    @abstractmethod
    def build(self, input_shape: tuple[int, ...], outputs: int) -> nn.Module: ...


NETWORKS: Registry[Network] = Registry("few-shot model", Network)


@NETWORKS.register("mlp")
class MLP(Network):
    """ReLU layers of `widths` units on the flattened input, then a linear head."""

    widths: tuple[PositiveInt, ...] = (40, 40)

    def build(self, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
        sizes = (math.prod(input_shape), *self.widths)
        hidden = (m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU()))
        return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(sizes[-1], outputs))


@NETWORKS.register("conv4")
class Conv4(Network):
    """Blocks of 3x3 convolution, 2x2 max pooling, BatchNorm and ReLU, then a linear head.

    The head starts at zero and reads features of a fixed length. One inner step then makes each
    of its rows a class's mean feature, so training starts from a prototype classifier.

    To save time on a CPU, it also differs from the usual Conv-4 in having a narrower first block,
    and in pooling before it normalises. With it, `fomaml` and `reptile` start far more slowly than
    the second-order algorithms do.

    Args:
        widths: The channels of each block.
        feature_length: The norm that features are scaled to. The head's effective inner rate
            grows with its square.
    """

    has_batch_norm: ClassVar[bool] = True
    widths: tuple[PositiveInt, ...] = Field((32, 64, 64, 64), min_length=1)
    feature_length: PositiveFloat = 24.0

    def build(self, input_shape: tuple[int, ...], outputs: int) -> nn.Module:
        if len(input_shape) != 3:
            raise InputError("model: 'conv4' takes images, and these tasks have none. Try 'mlp'.")
        channels, height, width = input_shape
        layers: list[nn.Module] = []
        for before, after in pairwise((channels, *self.widths)):
            layers.append(nn.Conv2d(before, after, 3, padding=1, bias=False))
            # Pooling first leaves the norm a quarter of the work. It stops short of a single
            # pixel, of which a few examples give poor statistics.
            if min(height, width) >= 4:
                layers.append(nn.MaxPool2d(2))
                height, width = height // 2, width // 2
            layers += [nn.BatchNorm2d(after), nn.ReLU()]
        head = nn.Linear(self.widths[-1] * height * width, outputs, bias=False)
        nn.init.zeros_(head.weight)
        # Without the last ReLU, features of different classes can point apart.
        return nn.Sequential(*layers[:-1], nn.Flatten(), _FixedLength(self.feature_length), head)


class _FixedLength(nn.Module):
    def __init__(self, length: float) -> None:
        super().__init__()
        self.length = length

    def forward(self, features: Tensor) -> Tensor:
        return features * (self.length * (features.square().sum(-1, keepdim=True) + 1e-6).rsqrt())
