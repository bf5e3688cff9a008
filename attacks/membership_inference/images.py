"""Images as candidates."""

from typing import Any, cast

import torch
from torch import Tensor

from harness.core.errors import InputError
from harness.modalities.images.inputs import ImageInput

from .kind import Kind, kind_of

_ROUNDING = 1e-3


class Images(Kind):
    """Pixels in [0, 1], or bytes."""

    def checked(self, inputs: Any, what: str) -> Tensor:
        pixels = super().checked(inputs, what)
        if len(pixels) and pixels.dtype != torch.uint8:
            least, most = map(float, pixels.aminmax())
            if least < -_ROUNDING or most > 1 + _ROUNDING:
                raise InputError(
                    f"{what} must be pixels in [0, 1], and lie in [{least:.3g}, {most:.3g}]. The "
                    "attack normalises them itself, as the Observation's ImageInput says."
                )
        return pixels

    def feed(self, rows: Tensor) -> Tensor:
        pixels = super().feed(rows / 255 if rows.dtype == torch.uint8 else rows)
        return cast(ImageInput, self.observation.inputs).normalise(pixels)


kind_of.register(ImageInput, lambda _: Images)
