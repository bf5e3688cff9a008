"""One bit a value."""

import torch
from torch import Tensor

from meta import Params

from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor, Imitation
from ..parts import Encoded
from ..payload import PayloadError
from .bits import pack_bits, packed_size, unpack_bits
from .numerics import widened, working_dtype

_WRONG_SIGN = 3.0
"""The weight of a wrong sign's magnitude, against that of an error in the tensor's scale."""


@COMPRESSORS.register("sign")
class Sign(Compressor):
    """Each value's sign, times its tensor's mean magnitude. Zero counts as positive.

    That scale is the one of least squared error, so error feedback stays bounded.

    It sends the parts `signs` (one bit a value, least significant first, set for negative) and
    `scale` (float64 for a float64 tensor, and otherwise float32). An attacker imitates it by the
    received signs at its guess's mean magnitude, less a penalty on each entry of the wrong sign.
    """

    compression_param_names = ("signs", "scale")

    def distortion(self) -> Distortion:
        return Distortion(rounded=True)

    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params:
        values = widened(tensor).cpu().numpy().reshape(-1)
        # NumPy's sum is the same under any number of threads.
        scale = abs(values).mean(dtype="float64")
        return {
            "signs": pack_bits(torch.from_numpy(values < 0), 1),
            "scale": torch.tensor(scale, dtype=working_dtype(tensor.dtype)),
        }

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        negative = unpack_bits(parts["signs"], 1, shape.numel()).view(shape)
        return negative.to(parts["scale"].dtype).mul_(-2).add_(1).mul_(parts["scale"])

    def check(self, encoded: Encoded) -> None:
        encoded.expect("signs", (packed_size(encoded.shape.numel(), 1),), torch.uint8)
        encoded.expect("scale", (), working_dtype(encoded.dtype))
        if encoded.parts["scale"] < 0:
            raise PayloadError("Its scale is negative.")

    def imitate(self, encoded: Encoded) -> Imitation:
        # Straight-through signs would let a guess shrink to nothing. This holds its scale.
        signs = self.decode(encoded.parts, encoded.shape).sign().to(encoded.dtype)
        return lambda tensor: signs * (tensor.abs().mean() - _WRONG_SIGN * (-signs * tensor).relu())
