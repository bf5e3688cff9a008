"""Every value travels."""

import torch
from torch import Tensor

from meta import Params

from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor
from ..payload import PayloadError


@COMPRESSORS.register("dense")
class Dense(Compressor):
    """Lossless: the payload is the tensors themselves."""

    lossless = True

    def distortion(self) -> Distortion:
        return Distortion()

    def encode(self, tensor: Tensor, generator: torch.Generator) -> None:
        return None

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        raise PayloadError("The payload declares a tensor, but holds none of its values.")
