"""LeNet-5, and the sigmoid network that gradient inversion papers call LeNet."""

import math

from torch import nn

from ....models.architecture import MODELS
from .architecture import ImageArchitecture


@MODELS.register("lenet")
class LeNet(ImageArchitecture):
    """5x5 convolutions of 6 and 16 channels with ReLU and max pooling, then 120 and 84 units.

    An image under 32 pixels a side is padded in the first convolution, as LeNet-5 pads MNIST, and
    one under 16 in the second too.
    """

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels, *sides = shape
        layers: list[nn.Module] = []
        for width, padded_below in ((6, 32), (16, 16)):
            padding = 2 if min(shape[1:]) < padded_below else 0
            layers += [nn.Conv2d(channels, width, 5, padding=padding), nn.ReLU()]
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
            channels, sides = width, [math.ceil((side + 2 * padding - 4) / 2) for side in sides]
        return nn.Sequential(
            *layers,
            nn.Flatten(),
            nn.Linear(channels * math.prod(sides), 120),
            nn.ReLU(),
            nn.Linear(120, 84),
            nn.ReLU(),
            nn.Linear(84, classes),
        )


@MODELS.register("lenet-dlg")
class SigmoidLeNet(ImageArchitecture):
    """The network of Deep Leakage from Gradients (Zhu, Liu and Han, 2019).

    Three 5x5 sigmoid convolutions of 12 channels with strides 2, 2 and 1, then a linear head.
    Every weight and bias starts uniform between -0.5 and 0.5.
    """

    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module:
        channels, height, width = shape
        model = nn.Sequential(
            nn.Conv2d(channels, 12, 5, stride=2, padding=2),
            nn.Sigmoid(),
            nn.Conv2d(12, 12, 5, stride=2, padding=2),
            nn.Sigmoid(),
            nn.Conv2d(12, 12, 5, padding=2),
            nn.Sigmoid(),
            nn.Flatten(),
            nn.Linear(12 * math.ceil(height / 4) * math.ceil(width / 4), classes),
        )
        for parameter in model.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5)
        return model
