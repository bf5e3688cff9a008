"""Small convolutional networks."""

from typing import Literal

from pydantic import PositiveInt
from torch import nn

from ....models.architecture import MODELS
from .architecture import ImageArchitecture


@MODELS.register("cnn")
class CNN(ImageArchitecture):
    """Two 3x3 ReLU convolutions of `width` and twice `width` channels, pooling and a head."""

    width: PositiveInt = 16

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels, height, width = shape
        return nn.Sequential(
            nn.Conv2d(channels, self.width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(self.width, 2 * self.width, 3, padding=1),
            nn.ReLU(),
            nn.AvgPool2d(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(2 * self.width * _halved(height) * _halved(width), classes),
        )


@MODELS.register("convnet")
class ConvNet(ImageArchitecture):
    """Four 3x3 convolutions of 1, 2, 2 and 4 times `width` channels, each with a norm and ReLU.

    2x2 max pooling follows the second and the fourth, then one linear layer.

    Args:
        width: The channels of the first convolution.
        norm: "batch" for BatchNorm, "group" for GroupNorm, which DP-SGD can train, or "none".
    """

    width: PositiveInt = 16
    norm: Literal["batch", "group", "none"] = "batch"

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels, height, width = shape
        layers: list[nn.Module] = []
        for factor, pooled in ((1, False), (2, True), (2, False), (4, True)):
            layers.append(nn.Conv2d(channels, factor * self.width, 3, padding=1))
            channels = factor * self.width
            if self.norm != "none":
                layers.append(
                    nn.BatchNorm2d(channels) if self.norm == "batch" else nn.GroupNorm(1, channels)
                )
            layers.append(nn.ReLU())
            if pooled:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
                height, width = _halved(height), _halved(width)
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, classes))


@MODELS.register("fedavg-cnn")
class FedAvgCNN(ImageArchitecture):
    """The CNN of the FedAvg paper (McMahan et al., 2017).

    5x5 convolutions of 32 and 64 channels, each with ReLU and 2x2 max pooling, then 512 units.
    """

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels, height, width = shape
        return nn.Sequential(
            nn.Conv2d(channels, 32, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Conv2d(32, 64, 5, padding=2),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.Flatten(),
            nn.Linear(64 * _halved(_halved(height)) * _halved(_halved(width)), 512),
            nn.ReLU(),
            nn.Linear(512, classes),
        )


def _halved(size: int) -> int:
    return (size + 1) // 2
