"""MNIST and Fashion-MNIST, in the folders where torchvision keeps them."""

import gzip
import zlib
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from ....core.errors import InputError
from ....data.dataset import DATASETS, Dataset
from ....data.downloads import download_or_explain
from ..data import ImageData

_TRAIN = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte")
_TEST = ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


class _IdxDataset(Dataset):
    """Read directly: torchvision takes seconds to import, and wants its files unpacked."""

    torchvision_name: ClassVar[str]
    class_names: ClassVar[tuple[str, ...]]
    source: ClassVar[str]
    credit: ClassVar[str]

    def load(self, root: Path) -> ImageData:
        folder = root / self.torchvision_name / "raw"
        missing = [f"{name}.gz" for name in _TRAIN + _TEST if not _find(folder, name).is_file()]
        if missing:
            download_or_explain(
                self.torchvision_name, lambda: self._download(root), missing, self.source, folder
            )
        train, test = (self._read(folder, *names) for names in (_TRAIN, _TEST))
        return ImageData.of(train, test, self.class_names, self.credit)

    def _download(self, root: Path) -> None:
        from torchvision import datasets

        getattr(datasets, self.torchvision_name)(root, download=True)

    def _read(self, folder: Path, image_name: str, label_name: str) -> tuple[Tensor, Tensor]:
        images = _read_idx(_find(folder, image_name), dimensions=3)
        label_file = _find(folder, label_name)
        labels = _read_idx(label_file, dimensions=1)
        if len(labels) != len(images):
            raise InputError(f"{label_file} has {len(labels)} labels for {len(images)} images.")
        if labels.max() >= len(self.class_names):
            raise InputError(f"{label_file} has the label {labels.max()}, which is no class here.")
        return images.unsqueeze(1), labels.long()


@DATASETS.register("mnist")
class MNIST(_IdxDataset):
    """70,000 handwritten digits of 28x28 pixels.

    It is downloaded if missing. Without a network, put `{train,t10k}-images-idx3-ubyte.gz` and
    `{train,t10k}-labels-idx1-ubyte.gz`, packed or not, in `MNIST/raw/` in the data folder.
    """

    torchvision_name: ClassVar[str] = "MNIST"
    class_names: ClassVar[tuple[str, ...]] = tuple("0123456789")
    source: ClassVar[str] = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    credit: ClassVar[str] = "MNIST: Y. LeCun, C. Cortes and C. Burges, 1998."


@DATASETS.register("fashion-mnist")
class FashionMNIST(_IdxDataset):
    """70,000 grey pictures of clothes, of 28x28 pixels.

    It is downloaded if missing. Without a network, put its four files, which are named as those of
    `mnist`, in `FashionMNIST/raw/` in the data folder.
    """

    torchvision_name: ClassVar[str] = "FashionMNIST"
    class_names: ClassVar[tuple[str, ...]] = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    source: ClassVar[str] = "https://github.com/zalandoresearch/fashion-mnist"
    credit: ClassVar[str] = "Fashion-MNIST: H. Xiao, K. Rasul and R. Vollgraf, 2017 (MIT licence)."


def _find(folder: Path, name: str) -> Path:
    return folder / name if (folder / name).is_file() else folder / f"{name}.gz"


def _read_idx(path: Path, dimensions: int) -> Tensor:
    try:
        content = path.read_bytes()
        # By content, since some browsers unpack a download and keep its name.
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if content[:4] != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it is no IDX file of bytes with {dimensions} dimensions")
        shape = np.frombuffer(content, ">u4", count=dimensions, offset=4)
        if not shape.all():
            raise ValueError("it is empty")
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        return torch.from_numpy(values.reshape(shape).copy())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Replace it, or delete it.") from None
