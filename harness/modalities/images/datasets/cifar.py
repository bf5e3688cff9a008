"""CIFAR-10 and CIFAR-100. torchvision reads them, and unpickles only files of known checksums."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from ....data.dataset import DATASETS, Dataset
from ....data.downloads import download_or_explain
from ..data import ImageData

_SOURCE = "https://www.cs.toronto.edu/~kriz/cifar.html"


class _CIFAR(Dataset):
    torchvision_name: ClassVar[str]

    def load(self, root: Path) -> ImageData:
        from torchvision import datasets

        reader = getattr(datasets, self.torchvision_name)
        try:
            train = reader(root)
        except RuntimeError:
            # With the archive in place, this unpacks it and fetches nothing.
            download_or_explain(
                self.torchvision_name,
                lambda: reader(root, download=True),
                [reader.filename],
                _SOURCE,
                root,
            )
            train = reader(root)
        test = reader(root, train=False)
        return ImageData.of(_pair(train), _pair(test), train.classes, "CIFAR: A. Krizhevsky, 2009.")


@DATASETS.register("cifar10")
class CIFAR10(_CIFAR):
    """60,000 colour pictures of 32x32 pixels, in 10 classes.

    It is downloaded if missing. Without a network, put `cifar-10-python.tar.gz` in the data folder.
    """

    torchvision_name: ClassVar[str] = "CIFAR10"


@DATASETS.register("cifar100")
class CIFAR100(_CIFAR):
    """60,000 colour pictures of 32x32 pixels, in 100 classes.

    It is downloaded if missing. Without a network, put `cifar-100-python.tar.gz` in the data
    folder.
    """

    torchvision_name: ClassVar[str] = "CIFAR100"


def _pair(part: Any) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(part.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(part.targets)
