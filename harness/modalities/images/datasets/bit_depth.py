"""Which value is white, in images of more than 8 bits."""

from typing import Annotated

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION
from pydantic import Field, PositiveFloat

from ....core.errors import InputError

_FULL_SCALE = 65535
# Sensors of 8 to 14 bits are saved in 16 with their values unscaled.
_MOST_IN_14_BITS = 2**14 - 1
_SETTING = "dataset.white (white, with --images)"
_REMEDY = f"Save them with 8 bits, or set {_SETTING} to a white pixel's value."

White = Annotated[PositiveFloat | None, Field(exclude_if=lambda white: white is None)]
"""Stored only if it is given, so that a run which was stored without it resumes."""


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(file: Image.Image) -> bool:
    """Whether a file that is not yet loaded has 16 bits a channel, of which Pillow keeps 8."""
    layouts = [str(tile.args) for tile in getattr(file, "tile", ())]
    return not is_deep_grey(file) and any(f";16{end}" in text for text in layouts for end in "BLN")


def white_is_zero(file: Image.Image) -> bool:
    """Whether a TIFF says so. Pillow heeds that up to 8 bits only."""
    return getattr(file, "tag_v2", {}).get(PHOTOMETRIC_INTERPRETATION) == 0


class WhiteLevel:
    """Scales one set of images. One may be dark, so only the whole set can put white in doubt."""

    def __init__(self, white: float | None = None) -> None:
        self._white = white
        self._peak: float | None = None
        self._colour_peak: int | None = None
        self._is_stretched = True

    def levels(self, image: Image.Image, inverted: bool) -> np.ndarray:
        """A deep grey image, from 0 for black to 1 for white."""
        values = np.asarray(image, dtype=np.float64)
        white = self._white or (1 if image.mode == "F" else _FULL_SCALE)
        levels = values / white
        if not -0.01 <= levels.min() <= levels.max() <= 1.01:
            raise InputError(f"its values lie outside 0 to {white:g}. {_REMEDY}")
        if self._white or image.mode != "F":
            self._peak = max(self._peak or 0, values.max())
            # 8 bits that were stretched to 16 are multiples of 257.
            self._is_stretched = self._is_stretched and not (values % 257).any()
        return (1 - levels if inverted else levels).clip(0, 1)

    def note_colour(self, image: Image.Image) -> None:
        """Take in the upper 8 bits of a deep colour image."""
        self._colour_peak = max(self._colour_peak or 0, int(np.asarray(image)[..., :3].max()))

    def check(self) -> None:
        """Call it after the last image."""
        if self._colour_peak is not None and (
            self._white != _FULL_SCALE
            if self._white
            else self._colour_peak <= _MOST_IN_14_BITS >> 8
        ):
            raise InputError(
                "Colour images of 16 bits are read by their upper 8, and these seem not to use "
                f"them. If white is 65535, set {_SETTING} to that. Otherwise save them with 8 "
                "bits, or in an .npz file."
            )
        if self._white and self._peak is None and self._colour_peak is None:
            raise InputError("dataset.white: it is for images of over 8 bits, and there are none.")
        if not (self._white or self._is_stretched) and (self._peak or 0) <= _MOST_IN_14_BITS:
            raise InputError(
                f"The images have 16 bits or more, but their values reach only {self._peak:g}, so "
                f"their scale is unclear. {_REMEDY}"
            )
