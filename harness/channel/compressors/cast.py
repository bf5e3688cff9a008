"""Half-precision values."""

from typing import Any, Literal

import torch
from pydantic import field_validator
from torch import Tensor

from meta import Params

from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor, Imitation
from ..parts import Encoded
from .numerics import straight_through

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_TORCH_NAMES = {"float16": "fp16", "bfloat16": "bf16"}


@COMPRESSORS.register("cast")
class Cast(Compressor):
    """Every value, rounded to `dtype`. One that overflows it (65,504 for fp16) is refused.

    It sends the part `values`, in the tensor's shape. An attacker imitates it by rounding, with the
    gradient passed straight through.
    """

    dtype: Literal["fp16", "bf16"] = "fp16"

    compression_param_names = ("values",)

    @field_validator("dtype", mode="before")
    @classmethod
    def _by_short_name(cls, dtype: Any) -> Any:
        return _TORCH_NAMES.get(str(dtype).lower().removeprefix("torch."), dtype)

    def distortion(self) -> Distortion:
        return Distortion(rounded=True)

    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params:
        return {"values": tensor.to(_DTYPES[self.dtype])}

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        return parts["values"]

    def check(self, encoded: Encoded) -> None:
        encoded.expect("values", encoded.shape, _DTYPES[self.dtype])

    def imitate(self, encoded: Encoded) -> Imitation:
        dtype = _DTYPES[self.dtype]
        # An overflow becomes the largest number, so that a wild guess keeps a finite loss.
        return lambda tensor: straight_through(
            tensor, tensor.detach().to(dtype).nan_to_num(torch.nan)
        )
