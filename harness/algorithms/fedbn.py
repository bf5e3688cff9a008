"""Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization",
2021."""

from torch import nn

from meta.internals import BatchNorm

from ..aggregation.mean import Mean
from ..core.registry import SettingError
from ..models.state import named_tensors, tracking_norms, trainable_parameters
from .algorithm import ALGORITHMS, ClientAlgorithm


@ALGORITHMS.register("fedbn")
class FedBN(ClientAlgorithm):
    """Each client keeps its BatchNorm layers, weights and statistics, and counts once.

    This suits clients whose inputs differ, such as scans from different devices. Judge it by
    `personal_accuracy`, since the global model's BatchNorm layers are never trained.

    Li et al., "FedBN: Federated Learning on Non-IID Features via Local Batch Normalization", 2021.
    """

    personalises = True

    def local_weights(self, model: nn.Module) -> list[str]:
        tracking = tracking_norms(model)
        norms = tuple(
            f"{name}."
            for name, layer in model.named_modules()
            if isinstance(layer, BatchNorm) and (name in tracking or trainable_parameters(layer))
        )
        if not norms:
            raise SettingError(
                "strategy",
                "FedBN keeps BatchNorm layers local, and this model trains none. Use a model that "
                "does, such as convnet, or name other layers in fedper's personal_layers.",
            )
        return [name for name in named_tensors(model) if name.startswith(norms)]

    def aggregator(self) -> Mean:
        return Mean(weighted_by="clients")
