"""The CIFAR ResNets of He, Zhang, Ren and Sun, 2016."""

from typing import ClassVar, Literal

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad, relu

from ....models.architecture import MODELS
from .architecture import ImageArchitecture

Norm = Literal["batch", "group", "none"]


class _Block(nn.Module):
    """Two convolutions, beside the paper's shortcut without weights (its option A)."""

    def __init__(self, channels: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        self.conv1, self.norm1 = _normed_convolution(channels, width, stride, norm)
        self.conv2, self.norm2 = _normed_convolution(width, width, 1, norm)
        self.stride, self.new_channels = stride, width - channels

    def forward(self, inputs: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(relu(self.norm1(self.conv1(inputs)))))
        if self.stride > 1:
            inputs = inputs[..., :: self.stride, :: self.stride]
            inputs = pad(inputs, (0, 0, 0, 0, 0, self.new_channels))
        return relu(inputs + residual)


def _normed_convolution(
    channels: int, width: int, stride: int, norm: Norm
) -> tuple[nn.Module, nn.Module]:
    convolution = nn.Conv2d(channels, width, 3, stride, padding=1, bias=norm == "none")
    if norm == "none":
        # With no norm, He's larger initial weights would double the variance in every block.
        return convolution, nn.Identity()
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return convolution, nn.BatchNorm2d(width) if norm == "batch" else nn.GroupNorm(1, width)


class _ResNet(ImageArchitecture):
    blocks_per_stage: ClassVar[int]

    width: PositiveInt = 16
    norm: Norm = "batch"

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels = self.width
        layers = [*_normed_convolution(shape[0], channels, 1, self.norm), nn.ReLU()]
        for stage in range(3):
            for block in range(self.blocks_per_stage):
                stride = 2 if stage and not block else 1
                layers.append(_Block(channels, stride * channels, stride, self.norm))
                channels *= stride
        head = nn.Linear(channels, classes)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@MODELS.register("resnet20")
class ResNet20(_ResNet):
    """Three stages of three residual blocks, of 1, 2 and 4 times `width` channels.

    It is the CIFAR ResNet of He et al. (2016), whose shortcuts have no weights. `norm` is "batch",
    "group" or "none".
    """

    blocks_per_stage: ClassVar[int] = 3


@MODELS.register("resnet32")
class ResNet32(_ResNet):
    """Three stages of five residual blocks, of 1, 2 and 4 times `width` channels.

    It is a deeper `resnet20`, with the same settings.
    """

    blocks_per_stage: ClassVar[int] = 5


@MODELS.register("resnet56")
class ResNet56(_ResNet):
    """Three stages of nine residual blocks, of 1, 2 and 4 times `width` channels.

    It is a deeper `resnet20`, with the same settings.
    """

    blocks_per_stage: ClassVar[int] = 9
