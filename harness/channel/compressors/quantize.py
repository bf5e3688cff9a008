"""A few bits a value."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from meta import Params

from ...core.registry import SettingError
from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor, Imitation
from ..parts import Encoded
from ..payload import PayloadError
from .bits import pack_bits, packed_size, unpack_bits
from .numerics import numpy_generator, straight_through, widened

_SLACK = 1e-3
"""In steps of the grid: rounding error must not move a value that lay on a cell's edge."""


@COMPRESSORS.register("quantize")
class Quantize(Compressor):
    """Rounds to `2**bits` evenly spaced levels, from each bucket's least value to its greatest.

    It sends the parts `codes` (uint8, with the levels packed end to end, least significant bit
    first) and `bounds` (a row of the least and greatest value for each bucket). An attacker
    imitates it by rounding to the received grid, with the gradient passed straight through. A value
    that could have been rounded to the received level gets that level.

    With one bit, every value moves to an end of its bucket, so the error can exceed the input.
    Error feedback would diverge and is refused: use `sign`, or two bits or more.

    Args:
        bits: From 1 to 8.
        stochastic: Round up or down at random, so that the mean is the value itself.
        bucket_size: How many consecutive values share a grid. None gives each tensor one.
    """

    bits: Annotated[int, Field(ge=1, le=8)] = 8
    stochastic: bool = False
    bucket_size: PositiveInt | None = 512

    compression_param_names = ("codes", "bounds")

    def distortion(self) -> Distortion:
        return Distortion(rounded=True)

    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params:
        buckets = self._buckets(widened(tensor).flatten())
        low, high = buckets.amin(1, keepdim=True), buckets.amax(1, keepdim=True)
        # In halves, since high - low can overflow.
        span = high / 2 - low / 2
        places = (buckets / 2).sub_(low / 2).div_(span.where(span > 0, 1)).mul_(self._top)
        if self.stochastic:
            draws = numpy_generator(generator).random(tuple(places.shape), np.float32)
            codes = places.floor().add_(torch.from_numpy(draws).to(places.device) < places.frac())
        else:
            codes = places.round_()
        return {
            "codes": pack_bits(codes.flatten()[: tensor.numel()], self.bits),
            "bounds": torch.cat([low, high], 1).to(tensor.dtype),
        }

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        low, high = widened(parts["bounds"]).split(1, 1)
        codes = self._buckets(unpack_bits(parts["codes"], self.bits, shape.numel()))
        share = codes.to(low.dtype).div_(self._top)
        values = (1 - share).mul_(low).add_(share.mul_(high)).clamp_(low, high)
        return values.flatten()[: shape.numel()].view(shape)

    def check(self, encoded: Encoded) -> None:
        size = encoded.shape.numel()
        encoded.expect("codes", (packed_size(size, self.bits),), torch.uint8)
        encoded.expect("bounds", (-(-size // self._width(size)), 2), encoded.dtype)
        low, high = encoded.parts["bounds"].unbind(1)
        if (low > high).any():
            raise PayloadError("A bucket's least value is above its greatest.")

    def check_error_feedback(self) -> None:
        # A residual spans at most 1 / top of what was rounded, or 2 / top if that was at random.
        if self.bits == 1:
            raise SettingError(
                "error_feedback",
                "the residual of 'quantize' diverges with bits=1. Use 'sign', or 2 bits or more.",
            )

    def imitate(self, encoded: Encoded) -> Imitation:
        size = encoded.shape.numel()
        received = self.decode(encoded.parts, encoded.shape)
        low, high = widened(encoded.parts["bounds"]).unbind(1)
        steps = (high / self._top - low / self._top).repeat_interleave(self._width(size))
        step = steps[:size].view(encoded.shape)
        # A constant bucket has no grid, and a step this fine leaves a guess as it is.
        step = step.clamp(min=1e-20)
        reach = (1.0 if self.stochastic else 0.5) + _SLACK

        def snap(tensor: Tensor) -> Tensor:
            """To the received level where the client could have rounded to it, else further."""
            offset = (tensor.detach() - received) / step
            moves = (offset.abs() - reach).clamp(min=0).ceil().copysign(offset)
            return straight_through(tensor, torch.addcmul(received, moves, step))

        return snap

    @property
    def _top(self) -> int:
        return 2**self.bits - 1

    def _width(self, size: int) -> int:
        return min(self.bucket_size or size, size)

    def _buckets(self, flat: Tensor) -> Tensor:
        width = self._width(len(flat))
        if missing := -len(flat) % width:
            flat = torch.cat([flat, flat[-1:].expand(missing)])
        return flat.reshape(-1, width)
