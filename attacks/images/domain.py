"""What the closed form knows of images."""

from torch import Tensor

from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ..layers.domain import Domain, domain_of
from .size import Footprint

_LEVELS = 255
_FEWEST_GREY_PIXELS = 16
_MEAN_DISTANCE_TO_A_LEVEL = 0.08
"""Values that know nothing of the levels are a quarter of a level away on average."""


@domain_of.register(ImageInput)
class ImageDomain(Domain[ImageInput]):
    """Pixels in [0, 1]."""

    def examples(self, values: Tensor, labels: Tensor) -> ImageExamples:
        return ImageExamples(values, labels, self.inputs)

    def projected(self, values: Tensor) -> Tensor:
        return values.clamp(0, 1)

    def is_possible(self, values: Tensor) -> bool:
        return bool((values - self.projected(values)).abs().max() <= 0.01)

    def is_unmixed(self, values: Tensor) -> bool:
        """Mixtures do not fall on the 256 levels of a byte. Black and white say nothing."""
        levels = _LEVELS * values.flatten(1)
        grey = (levels > 0.5) & (levels < _LEVELS - 0.5)
        distance = ((levels - levels.round()).abs() * grey).sum(1) / grey.sum(1).clamp(min=1)
        has_greys = grey.sum(1).min() >= _FEWEST_GREY_PIXELS
        return bool(has_greys and distance.max() < _MEAN_DISTANCE_TO_A_LEVEL)

    def check_size(self, observation: Observation) -> None:
        Footprint(observation, self.inputs)
