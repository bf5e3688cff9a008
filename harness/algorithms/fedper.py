"""Arivazhagan et al., "Federated Learning with Personalization Layers", 2019."""

from typing import Annotated

from pydantic import Field, PositiveInt
from torch import nn

from ..core.errors import suggest
from ..core.registry import SettingError
from ..models.state import named_tensors, trainable_parameters
from .algorithm import ALGORITHMS, ClientAlgorithm


@ALGORITHMS.register("fedper")
class FedPer(ClientAlgorithm):
    """Clients share the base layers, and each keeps its own personalization layers.

    Judge it by `personal_accuracy`, since those layers are never trained in the global model.

    Arivazhagan et al., "Federated Learning with Personalization Layers", 2019.

    Args:
        personal_layers: How many of the last layers with trained weights stay with each client, in
            the order in which the model defines them. It may also be a list of module names.
    """

    personalises = True
    personal_layers: PositiveInt | Annotated[tuple[str, ...], Field(min_length=1)] = 1

    def local_weights(self, model: nn.Module) -> list[str]:
        tensors = named_tensors(model)
        if isinstance(self.personal_layers, int):
            last = list(dict.fromkeys(map(_layer, trainable_parameters(model))))
            return [name for name in tensors if _layer(name) in last[-self.personal_layers :]]
        for module in self.personal_layers:
            if not any(name.startswith(f"{module}.") for name in trainable_parameters(model)):
                hint = suggest(module, set(map(_layer, trainable_parameters(model))))
                raise SettingError(
                    "strategy.personal_layers",
                    f"the model has no module {module!r} with trained weights of its own. {hint}",
                )
        prefixes = tuple(f"{module}." for module in self.personal_layers)
        return [name for name in tensors if name.startswith(prefixes)]


def _layer(name: str) -> str:
    """The module that a tensor belongs to. A parametrised weight lies deeper than its layer."""
    path = name.split(".")
    return ".".join(path[: path.index("parametrizations") if "parametrizations" in path else -1])
