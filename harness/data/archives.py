"""Read the arrays of a NumPy `.npz` file, with no pickles and within a limit."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from ..core.errors import InputError, suggest
from ..core.user_files import blamed_on
from ..modalities.images.datasets.arrays import class_name
from ..modalities.images.datasets.files import MAX_SET_BYTES
from .dataset import SPLIT_NAMES

_INPUTS = ("x", "images", "image", "imgs", "data", "inputs", "arr0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr1")
_CLASS_NAMES = ("classes", "classnames", "labelnames", "targetnames")


def array_key(name: str) -> str:
    """An array's name without its case and separators."""
    return re.sub(r"[-_ ]", "", name.lower())


class Archive:
    def __init__(self, file: NpzFile) -> None:
        assert file.zip is not None
        self._file = file
        self._sizes = {
            entry.filename.removesuffix(".npy"): entry.file_size
            for entry in file.zip.infolist()
            if entry.filename.endswith(".npy")
        }
        self._unpacked = 0
        self.names = list(self._sizes)

    def named(self, keys: Sequence[str]) -> list[str]:
        """The names of the arrays whose `array_key` is among `keys`."""
        return [name for name in self.names if array_key(name) in keys]

    def read(self, *names: str) -> list[np.ndarray]:
        for name in names:
            if name not in self._sizes:
                raise InputError(f"It has no array {name!r}. {suggest(name, self.names)}")
            self._unpacked += self._sizes[name]
        if self._unpacked > MAX_SET_BYTES:
            raise InputError(f"It unpacks to more than {MAX_SET_BYTES // 2**30} GiB.")
        return [self._array(name) for name in names]

    def dimensions(self, name: str) -> int:
        """How many axes an array has, or 0 if it cannot be read. Only its header is unpacked."""
        assert self._file.zip is not None
        with suppress(Exception), self._file.zip.open(f"{name}.npy") as entry:  # `read` says why.
            is_first = npy.read_magic(entry) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            return len(read_header(entry)[0])
        return 0

    def class_names(self) -> list[str] | None:
        listed = self.read(*self.named(_CLASS_NAMES)[:1])
        if not listed or listed[0].dtype.kind not in "SU":
            return None
        return [class_name(name) for name in listed[0].ravel().tolist()]

    def _array(self, name: str) -> np.ndarray:
        try:
            array = self._file[f"{name}.npy"]
        except Exception as error:  # A damaged archive fails in almost any way.
            if "allow_pickle" in str(error):
                raise InputError(
                    f"The array {name!r} holds Python objects, and reading those could run code. "
                    "Save numbers in arrays of one shape, a sparse matrix as its CSR arrays, and "
                    "names with .astype(str)."
                ) from None
            raise InputError(f"The array {name!r} cannot be read: {error}.") from None
        if not isinstance(array, np.ndarray):
            raise InputError(f"The array {name!r} cannot be read: it is not in NumPy's format.")
        return array


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Any `InputError` that is raised meanwhile names the file."""
    with blamed_on(path):
        try:
            # What `np.load` returns for an archive, without its turning to other formats.
            file = NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]
        except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
            raise InputError(f"It cannot be read as an .npz file: {error}.") from None
        with file:
            yield Archive(file)


def usual_names(archive: Archive) -> list[str]:
    """The names of the training inputs and labels, then those of any test ones."""
    pairs = {split: _pair(archive, words) for split, words in SPLIT_NAMES.items()}
    train = pairs["train"] or _pair(archive, [""])
    if not train:
        raise InputError(
            f"Its arrays ({', '.join(archive.names) or 'none'}) have no usual names, such as x "
            "and y. Set dataset.arrays to the names of the inputs and the labels."
        )
    return train + (pairs["test"] or pairs["validation"])


def _pair(archive: Archive, split_words: Sequence[str]) -> list[str]:
    found = []
    for words in (_INPUTS, _LABELS):
        usual = [name for w in words for s in split_words for name in (w + s, s + w)]
        found.append(archive.named(usual))
    inputs, labels = found
    if (len(inputs), len(labels)) not in ((0, 0), (1, 1)):
        raise InputError(
            f"It is unclear which of its arrays ({', '.join(archive.names)}) belong together. Set "
            "dataset.arrays to the names of the inputs and the labels, then of any test ones."
        )
    return inputs + labels
