"""Scheliga, Mäder and Seeland, "PRECODE - A Generic Model Extension to Prevent Deep Gradient
Leakage", 2022."""

import math
from collections import OrderedDict

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

from ...core.errors import InputError
from ...modalities.inputs import Inputs
from ...models.penalties import add_penalty
from ...privacy.distortion import Distortion
from .defence import DEFENCES, Defence
from .dense_layers import LayerName, dense_layers


@DEFENCES.register("precode")
class Precode(Defence):
    """Put a variational bottleneck before the model's last dense layer, and its KL in the loss.

    A dense encoder turns the features into the means and standard deviations of a Gaussian code,
    and a dense decoder turns a sample of that code back into features. The attacker does not know
    the sample. This guarantees nothing, though an epsilon from DP-SGD still holds. The model needs
    an `nn.Linear`, which the built-in one for a graph's nodes lacks.

    Training always samples the code, even for a victim of `metamonkey invert` in eval mode.
    Evaluation takes the code's mean so that scores repeat, whereas the authors' layer samples there
    too. The logged losses leave the KL term out. The bottleneck adds about `3 * size` weights for
    each feature, which can be far more than the model had, and its clients run one by one.

    A run's saved model holds the bottleneck, so load it into `defend_model(fresh_model, inputs)`.
    To train that model yourself, use `LocalTraining.run`, since a loop of your own would miss the
    KL term.

    Args:
        size: The number of entries in the code.
        beta: The weight of the KL divergence, in bits, from the code's distribution to N(0, I).
        layer: The name of another dense layer to put it before.

    Scheliga, Mäder and Seeland, "PRECODE - A Generic Model Extension to Prevent Deep Gradient
    Leakage", 2022.
    """

    size: PositiveInt = 256
    beta: NonNegativeFloat = 1e-3
    layer: LayerName = None

    def defend_model(self, model: nn.Module, inputs: Inputs) -> nn.Module:
        name, layer = dense_layers(model, inputs, self.layer, "precode").popitem()
        bottleneck = VariationalBottleneck(layer.in_features, self.size, self.beta)
        both = nn.Sequential(OrderedDict(bottleneck=bottleneck.to(layer.weight), layer=layer))
        if not name:
            return both
        model.set_submodule(name, both)
        return model

    def check_model(self, model: nn.Module, inputs: Inputs) -> None:
        if not any(isinstance(module, VariationalBottleneck) for module in model.modules()):
            raise InputError(
                "defences: precode is a part of the model, and this model lacks it. Train the one "
                "that its defend_model(model, inputs) returns."
            )

    def distortion(self) -> Distortion:
        return Distortion(sampled=True)


class VariationalBottleneck(nn.Module):
    """Encodes features as a Gaussian, and decodes a sample of it or, in eval mode, its mean."""

    def __init__(self, features: int, size: int, beta: float) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(features, 2 * size), nn.Linear(size, features)
        self.beta = beta

    def forward(self, features: Tensor) -> Tensor:
        mean, spread = self.encoder(features).chunk(2, -1)
        # It must not round to zero, since its logarithm is taken.
        std = softplus(spread).clamp(min=torch.finfo(spread.dtype).tiny)
        nats = (mean.square() + std.square() - 1) / 2 - std.log()
        add_penalty(self.beta / math.log(2) * nats.sum(-1).mean())
        return self.decoder(mean + std * torch.randn_like(std) if self.training else mean)
