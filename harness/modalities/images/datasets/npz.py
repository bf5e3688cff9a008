"""Images and labels in a NumPy `.npz` file."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ....core.errors import InputError
from ....data.archives import open_archive, usual_names
from ....data.dataset import DATASETS, LoadedData, data_root
from ....data.paths import DataPath, locate
from ....tasks.task import Task
from ...tables.dataset import TableDataset
from .arrays import ArrayDataset


@DATASETS.register("npz")
class NumpyFile(ArrayDataset):
    """Arrays with names such as x and y, or x_train, y_train, x_test and y_test.

    These names are known, in any letter case:

    - Images: `x`, `images`, `image`, `imgs`, `data`, `inputs` or `arr_0`.
    - Labels: `y`, `labels`, `label`, `targets`, `target` or `arr_1`.
    - Parts: those, with `train`, `test` or `val` before or after. If there is a test part, a
      validation part is not read.
    - Class names, which are optional: `classes`, `class_names`, `label_names` or `target_names`.

    Arrays of Python objects are refused, since reading them could run code. Flat rows are a table,
    unless a setting for images, such as `shape`, says otherwise. `ArrayDataset` describes the
    labels and the settings `layout`, `shape`, `white`, `mean` and `std`.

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

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        with suppress(InputError):  # Loading says what is wrong with the file.
            if self._is_table(data_root()):
                return TableDataset.defaults
        return {}

    def load_for(self, root: Path, task: Task) -> LoadedData:
        if self._is_table(root):
            return TableDataset(path=self.path, arrays=self.arrays).load_for(root, task)
        with open_archive(locate(self.path, root)) as archive:
            arrays = archive.read(*(self.arrays or usual_names(archive)))
            parts = list(zip(arrays[::2], arrays[1::2], strict=True))
            return self._assemble(parts, archive.class_names(), task)

    def _is_table(self, root: Path) -> bool:
        if any(getattr(self, setting) for setting in ArrayDataset.model_fields):
            return False
        with open_archive(locate(self.path, root)) as archive:
            return archive.dimensions((self.arrays or usual_names(archive))[0]) == 2
