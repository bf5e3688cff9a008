"""What all models for images share."""

from abc import abstractmethod

from torch import nn

from ....core.errors import InputError
from ....models.architecture import MODELS, Architecture
from ...inputs import Inputs
from ..inputs import ImageInput


class ImageArchitecture(Architecture):
    """An architecture for images."""

    @abstractmethod
    def build_for(self, shape: tuple[int, int, int], classes: int) -> nn.Module: ...

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        if not isinstance(inputs, ImageInput):
            raise InputError(f"The model {MODELS.name_of(self)!r} takes images, and these are not.")
        return self.build_for(inputs.shape, classes)
