"""Real images that ship inside scikit-learn and scikit-image, so they need no download."""

import importlib.util
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import PositiveInt

from ....core.memory import check_memory
from ....core.randomness import numpy_stream
from ....data.dataset import DATASETS, Dataset
from ..data import ImageData
from .files import open_image, to_tensor


@DATASETS.register("digits")
class Digits(Dataset):
    """scikit-learn's 1,797 handwritten digits of 8x8 pixels."""

    def load(self, root: Path) -> ImageData:
        # Read directly, since importing scikit-learn takes longer than a short run.
        table = np.loadtxt(_bundled("sklearn", "datasets/data/digits.csv.gz"), delimiter=",")
        images = torch.tensor(table[:, :-1] / 16, dtype=torch.float32).view(-1, 1, 8, 8)
        labels = torch.tensor(table[:, -1], dtype=torch.int64)
        credit = "Digits: E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, 1998."
        return ImageData.split(images, labels, [str(digit) for digit in range(10)], credit)


_PHOTOS = {
    "astronaut": ("skimage", "data/astronaut.png"),
    "cat": ("skimage", "data/chelsea.png"),
    "coffee": ("skimage", "data/coffee.png"),
    "flower": ("sklearn", "datasets/images/flower.jpg"),
    "rocket": ("skimage", "data/rocket.jpg"),
    "temple": ("sklearn", "datasets/images/china.jpg"),
}
_PHOTO_CREDIT = (
    "Photographs, cropped and scaled: astronaut by NASA and rocket by SpaceX (public domain); cat "
    "by Stefan van der Walt and coffee by Rachel Michetti (CC0); flower by vultilion and temple by "
    "danielbuechele (CC BY 2.0)."
)


@DATASETS.register("photos")
class Photos(Dataset):
    """600 crops of six photographs, each labelled by its photograph.

    Training and test crops overlap, so accuracy here shows that training runs, and no more.

    The photographs come with scikit-learn and scikit-image, so nothing is downloaded.

    Args:
        size: The side of each colour crop, in pixels.
    """

    size: PositiveInt = 32

    def load(self, root: Path) -> ImageData:
        # Each value is held as a byte a few times over, and as a float.
        needed = 100 * len(_PHOTOS) * 3 * self.size**2 * 8
        check_memory(needed, f"dataset.size: photographs {self.size:,} pixels wide", "Lower it.")
        rng = numpy_stream(0, "photos")
        crops = []
        for package, file in _PHOTOS.values():
            photo = open_image(_bundled(package, file))
            crops += [to_tensor(self._crop(photo, rng)) for _ in range(100)]
        labels = torch.arange(len(_PHOTOS)).repeat_interleave(100)
        return ImageData.split(torch.stack(crops), labels, list(_PHOTOS), _PHOTO_CREDIT)

    def _crop(self, photo: Image.Image, rng: np.random.Generator) -> Image.Image:
        side = min(photo.size) * rng.uniform(0.65, 1)
        left, top = (rng.uniform(0.2, 0.8) * (extent - side) for extent in photo.size)
        return photo.resize((self.size, self.size), box=(left, top, left + side, top + side))


def _bundled(package: str, file: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed. Install MetaMonkey again.")
    return Path(spec.origin).parent / file
