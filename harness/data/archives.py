"""Read the arrays of a NumPy `.npz` file, with no pickles and within a limit."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from ..core.errors import InputError, suggest
from ..core.user_files import blamed_on
from ..modalities.images.datasets.files import MAX_SET_BYTES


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
