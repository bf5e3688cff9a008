"""Steps at several resolutions at once."""

from torch import Tensor
from torch.nn.functional import interpolate

from .adam import AdamDirections

_COARSEST = 6


def has_halvings(shape: tuple[int, ...]) -> bool:
    return min(shape[-2:]) // 2 >= _COARSEST


class PyramidAdam:
    """The mean of Adam's directions on the image and on each of its halvings.

    A deep network's gradient is mostly noise from pixel to pixel. Averaged over a patch it is
    faint but steady, so a level of its own moves shapes and colours far sooner.
    """

    def __init__(self, pixels: Tensor) -> None:
        self._sizes = [list(pixels.shape[2:])]
        while has_halvings(tuple(self._sizes[-1])):
            self._sizes.append([side // 2 for side in self._sizes[-1]])
        halvings = (pixels.new_empty(*pixels.shape[:2], *size) for size in self._sizes[1:])
        self.levels = AdamDirections([pixels, *halvings])

    def direction(self, gradient: Tensor, coarse: float) -> Tensor:
        """Downhill. Each halving weighs `coarse` times as much as the image itself."""
        grads = [gradient]
        for size in self._sizes[1:]:
            grads.append(interpolate(grads[-1], size, mode="bilinear", antialias=True))
        finest, *halvings = self.levels(grads)
        directions = [finest, *(coarse * direction for direction in halvings)]
        total = directions.pop()
        for finer in reversed(directions):
            total = finer + interpolate(total, finer.shape[2:], mode="bilinear")
        return total / (1 + coarse * len(halvings))
