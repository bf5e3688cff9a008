"""Images and labels in a NumPy `.npz` file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ....core.errors import InputError
from ....data.archives import Archive, open_archive
from ....data.dataset import DATASETS, SPLIT_NAMES
from ....data.paths import DataPath, locate
from ..data import ImageData
from .arrays import ArrayDataset, class_name

_IMAGES = ("x", "images", "image", "imgs", "data", "inputs", "arr0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr1")
_CLASS_NAMES = ("classes", "classnames", "labelnames", "targetnames")


@DATASETS.register("npz")
class NumpyFile(ArrayDataset):
    """Arrays with names such as x and y, or x_train, y_train, x_test and y_test.

    Args:
        path: The file. A relative one is looked for here, then in the data folder.
        arrays: Other names: those of the images and the labels, then of any test ones.
    """

    breadth = 8

    path: DataPath
    arrays: tuple[str, str] | tuple[str, str, str, str] | None = None

    @classmethod
    def recognise(cls, value: Any) -> "NumpyFile | None":
        is_file = isinstance(value, str | Path) and Path(value).suffix.lower() == ".npz"
        return cls(path=value) if is_file else None

    def load(self, root: Path) -> ImageData:
        with open_archive(locate(self.path, root)) as archive:
            arrays = archive.read(*(self.arrays or _usual_names(archive)))
            parts = list(zip(arrays[::2], arrays[1::2], strict=True))
            return self._assemble(parts, _class_names(archive))


def _class_names(archive: Archive) -> list[str] | None:
    listed = archive.read(*archive.named(_CLASS_NAMES)[:1])
    if not listed or listed[0].dtype.kind not in "SU":
        return None
    return [class_name(name) for name in listed[0].ravel().tolist()]


def _usual_names(archive: Archive) -> list[str]:
    """The names of the training images and labels, then those of any test ones."""
    pairs = {split: _pair(archive, words) for split, words in SPLIT_NAMES.items()}
    train = pairs["train"] or _pair(archive, [""])
    if not train:
        raise InputError(
            f"Its arrays ({', '.join(archive.names) or 'none'}) have no usual names, such as x "
            "and y. Set dataset.arrays to the names of the images and the labels."
        )
    return train + (pairs["test"] or pairs["validation"])


def _pair(archive: Archive, split_words: Sequence[str]) -> list[str]:
    found = []
    for words in (_IMAGES, _LABELS):
        usual = [name for w in words for s in split_words for name in (w + s, s + w)]
        found.append(archive.named(usual))
    images, labels = found
    if (len(images), len(labels)) not in ((0, 0), (1, 1)):
        raise InputError(
            f"It is unclear which of its arrays ({', '.join(archive.names)}) belong together. Set "
            "dataset.arrays to the names of the images and the labels, then of any test ones."
        )
    return images + labels
