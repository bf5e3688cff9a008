"""What an attack on one layer knows of images."""

import math

import torch
from torch import Tensor, nn

from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ..attack import Attack, Budget, Reconstruction
from ..layers.domain import Domain, domain_of
from ..layers.reading import Reading
from .features import invert_features
from .onward import onward
from .size import Footprint

_LEVELS = 255
_FEWEST_GREY_PIXELS = 16
_MEAN_DISTANCE_TO_A_LEVEL = 0.08
"""Values that know nothing of the levels are a quarter of a level away on average."""
_MOST_STRETCH, _STRETCHES, _SAMPLED_PIXELS = 0.2, 401, 256


@domain_of.register(ImageInput)
class ImageDomain(Domain[ImageInput]):
    """Pixels in [0, 1]."""

    fewest_features = 0.05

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

    def scales_onto_grid(self, values: Tensor, origin: Tensor) -> Tensor:
        """1 where no factor makes the pixels gather at the levels of a byte."""
        start = _LEVELS * origin.flatten()
        offsets = _LEVELS * values.flatten(1) - start
        return torch.tensor([_stretch(own, start) for own in offsets]).to(values)

    def from_features(
        self, model: nn.Module, layer: str, features: Tensor, budget: Budget, iterations: int
    ) -> tuple[Tensor, bool]:
        found = invert_features(model, layer, features, self.inputs, budget, iterations)
        return found.pixels, found.interrupted

    def onward(
        self, observation: Observation, matching: Attack, reading: Reading, start: Reconstruction
    ) -> Attack:
        return onward(observation, matching, reading, start)

    def check_size(self, observation: Observation) -> None:
        Footprint(observation, self.inputs)


def _stretch(offsets: Tensor, start: Tensor) -> float:
    """The factor with which `start + factor * offsets` are nearest to whole numbers, or else 1."""
    # Pixels of one value, as in a black background, would fall on a level together by chance.
    order = offsets.argsort()
    distinct = order[1:][offsets[order].round().diff() > 0]
    distinct = distinct[:: math.ceil(len(distinct) / _SAMPLED_PIXELS) or 1]
    if len(distinct) < 2 * _FEWEST_GREY_PIXELS:
        return 1.0
    factors = 1 + torch.linspace(-_MOST_STRETCH, _MOST_STRETCH, _STRETCHES).to(offsets)
    levels = start[distinct] + factors[:, None] * offsets[distinct]
    gathering = (2 * math.pi * levels).cos().mean(1)
    # By chance, that mean varies by 1 / sqrt(2 * pixels).
    if gathering.max() < 4 / math.sqrt(len(distinct)):
        return 1.0
    factor = factors[gathering.argmax()]
    for _ in range(3):
        factor = ((start + factor * offsets).round() - start) @ offsets / (offsets @ offsets)
    return float(factor)
