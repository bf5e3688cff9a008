"""Steps at several resolutions at once."""

from torch import Tensor
from torch.nn.functional import interpolate

from .adam import AdamDirections
from .priors import from_opponents, to_opponents

_COARSEST = 6
_FINEST_COLOUR_STEP, _MOST_COLOUR_STEP = 0.1, 0.4
"""Beside a step in brightness. It doubles with each halving."""


def has_halvings(shape: tuple[int, ...], coarsest: int = _COARSEST) -> bool:
    return min(shape[-2:]) // 2 >= coarsest


class PyramidAdam:
    """The mean of Adam's directions on the image and on each of its halvings.

    A deep network's gradient is mostly noise from pixel to pixel. Averaged over a patch it is
    faint but steady, so a level of its own moves shapes and colours far sooner.
    """

    def __init__(self, pixels: Tensor, coarsest: int = _COARSEST) -> None:
        self._sizes = [list(pixels.shape[2:])]
        while has_halvings(tuple(self._sizes[-1]), coarsest):
            self._sizes.append([side // 2 for side in self._sizes[-1]])
        halvings = (pixels.new_empty(*pixels.shape[:2], *size) for size in self._sizes[1:])
        self.levels = AdamDirections([pixels, *halvings])

    def direction(self, gradient: Tensor, coarse: float) -> Tensor:
        """Downhill. Each halving weighs `coarse` times as much as the image itself."""
        finest, *halvings = self._directions(gradient)
        total = _summed([finest, *(coarse * direction for direction in halvings)])
        return total / (1 + coarse * len(halvings))

    def _directions(self, gradient: Tensor) -> list[Tensor]:
        grads = [gradient]
        for size in self._sizes[1:]:
            grads.append(interpolate(grads[-1], size, mode="bilinear", antialias=True))
        return self.levels(grads)


class ShapesFirstAdam(PyramidAdam):
    """For an update that leaves much open, where whatever a step adds tends to stay.

    The halvings go down to one pixel, and colour takes shorter steps than brightness. Each image's
    finest levels fade in, until the fraction `delays` of the search.
    """

    def __init__(self, pixels: Tensor, delays: Tensor) -> None:
        super().__init__(pixels, coarsest=1)
        self._delays = delays.clamp(min=1e-6)

    def direction(self, gradient: Tensor, coarse: float) -> Tensor:
        due = (1 - coarse) / self._delays
        weights = {0: due.clamp(max=1) ** 2, 1: coarse * (2 * due).clamp(max=1)}
        directions = []
        for level, direction in enumerate(self._directions(to_opponents(gradient))):
            if direction.shape[1] == 3:
                colour = min(_FINEST_COLOUR_STEP * 2**level, _MOST_COLOUR_STEP)
                direction = direction * direction.new_tensor([1, colour, colour / 2]).view(3, 1, 1)
            directions.append(weights.get(level, coarse) * direction)
        return from_opponents(_summed(directions)) * gradient.shape[1] ** 0.5 / (1 + 2 * coarse)


def _summed(directions: list[Tensor]) -> Tensor:
    total = directions[-1]
    for finer in reversed(directions[:-1]):
        total = finer + interpolate(total, finer.shape[2:], mode="bilinear")
    return total
