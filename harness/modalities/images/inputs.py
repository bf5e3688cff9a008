"""What a server knows of a client's images."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from ...core.registry import SettingError
from ...pretrained.calling import taking_pixels
from ..inputs import INPUTS, Inputs


@INPUTS.register("images")
class ImageInput(Inputs):
    """What a server knows of a client's images: their shape, their number and their normalisation.

    Pixels lie in [0, 1], and the model gets `(pixels - mean) / std`.

    Args:
        shape: The (channels, height, width) of one image.
        count: How many images the client trained on. If it is left out, a captured message supplies
            it, and otherwise it is 1.
        mean: One number, or one for each channel. By default nothing is subtracted.
        std: Likewise. By default nothing is divided.
    """

    noun = "image"

    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    count: PositiveInt = 1
    mean: tuple[float, ...] | None = None
    std: tuple[PositiveFloat, ...] | None = None

    def __init__(
        self,
        shape: Sequence[int],
        count: int | None = None,
        mean: float | Sequence[float] | Tensor | None = None,
        std: float | Sequence[float] | Tensor | None = None,
    ) -> None:
        # A count that was not given is 1, and yields to the one that a captured message reports.
        given = {} if count is None else {"count": count}
        super().__init__(shape=shape, mean=mean, std=std, **given)

    @property
    def known_count(self) -> int:
        return self.count

    @field_validator("shape", mode="before")
    @classmethod
    def _three_sizes(cls, shape: Any) -> Any:
        if not isinstance(shape, Sequence) or len(shape) != 3:
            raise ValueError(f"must be (channels, height, width), not {shape!r}.")
        return tuple(shape)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _as_tuple(cls, value: Any) -> Any:
        if hasattr(value, "flatten"):
            return value.flatten().tolist()
        return (value,) if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _one_for_each_channel(self) -> Self:
        for key, values in (("mean", self.mean), ("std", self.std)):
            if values is not None and len(values) not in (1, self.shape[0]):
                raise SettingError(key, f"{len(values)} values for {self.shape[0]} channels.")
        return self

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.shape

    def factory_keywords(self) -> dict[str, Any]:
        return {"shape": self.shape, "in_channels": self.shape[0]}

    def callable(self, model: nn.Module) -> nn.Module:
        return taking_pixels(model)

    def placeholder(self, count: int = 2) -> Tensor:
        return torch.zeros(count, *self.shape)

    def normalise(self, pixels: Tensor) -> Tensor:
        """Pixels in [0, 1] as the model takes them."""
        if self.mean is not None:
            pixels = pixels - _per_channel(self.mean, pixels)
        if self.std is not None:
            pixels = pixels / _per_channel(self.std, pixels)
        return pixels

    def with_count(self, count: int) -> "ImageInput":
        return ImageInput(self.shape, count, self.mean, self.std)


def _per_channel(values: tuple[float, ...], pixels: Tensor) -> Tensor | float:
    return values[0] if len(values) == 1 else pixels.new_tensor(values).view(-1, 1, 1)
