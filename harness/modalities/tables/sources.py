"""Files, DataFrames and arrays, each read into a DataFrame whose columns have distinct names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from ...core.cell_text import column_key
from ...core.errors import InputError, import_extra
from ...core.memory import check_memory
from ...core.user_files import blamed_on
from ...data.archives import open_archive, usual_names
from ...data.table_files import read_table
from .cells import find_column
from .dataset import PARQUET_SUFFIXES, TableDataset

_USUAL_TARGETS = ("target", "label", "class", "y")


@dataclass(frozen=True, eq=False)
class Source:
    """A table as it was given.

    Attributes:
        targets: The columns that it takes for targets, if the user names none.
        is_named: Whether it brought its columns' names.
        decimal: The decimal mark of its text, if anything settles it.
        class_names: Of targets that are class numbers.
    """

    frame: pd.DataFrame
    targets: Sequence[str] = ()
    is_named: bool = True
    decimal: str | None = None
    class_names: Sequence[str] | None = None


def read_file(path: Path, settings: TableDataset) -> list[Source]:
    """A table, and any test rows that the same file holds."""
    if path.suffix.lower() == ".npz":
        with open_archive(path) as archive:
            arrays = archive.read(*(settings.arrays or usual_names(archive)))
            pairs, classes = zip(arrays[::2], arrays[1::2], strict=True), archive.class_names()
            return [_from_arrays(x, y, settings, classes) for x, y in pairs]
    with blamed_on(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return [read_object(read_parquet(path), settings)]
        return [_read_text(path, settings)]


def read_object(given: Any, settings: TableDataset) -> Source:
    """A DataFrame, or a pair (X, y)."""
    if not isinstance(given, pd.DataFrame):
        return _from_arrays(given[0], given[1], settings)
    frame = named(given, list(map(str, given.columns)), settings.columns)
    return Source(frame, _usual_target(frame))


def read_parquet(path: Path) -> pd.DataFrame:
    parquet = import_extra("pyarrow.parquet", "parquet", "Reading a Parquet file")
    try:
        about = parquet.read_metadata(path)
        cells = about.num_rows * about.num_columns
        check_memory(24 * cells, f"Its {cells:,} cells", "Save fewer rows or columns.")
        return pd.read_parquet(path)
    except InputError:
        raise
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"It cannot be read as a Parquet file: {error}") from None


def _read_text(path: Path, settings: TableDataset) -> Source:
    wanted = {column_key(name) for name in settings.target if isinstance(name, str)}
    wanted = {key for key in wanted if key and not key.isdigit()}

    def is_header(cells: list[str]) -> bool:
        return settings.header is not False and not wanted.isdisjoint(map(column_key, cells))

    table = read_table(path, is_header, settings.header)
    if table.width < 2 or not len(table):
        raise InputError("It holds no table: that takes some rows, and two columns or more.")
    names = table.header or [f"x{at}" for at in range(table.width)]
    decimal = settings.decimal or table.decimal_mark(range(table.width))
    # As floats, long codes would lose digits and become one.
    codes = {column_key(str(name)) for name in (*settings.categorical, *settings.ignore_columns)}
    as_text = [at for at, name in enumerate(settings.columns or names) if column_key(name) in codes]
    frame = named(table.cells(decimal or ".", as_text), names, settings.columns)
    return Source(frame, _usual_target(frame), bool(table.header or settings.columns), decimal)


def _from_arrays(
    x: Any, y: Any, settings: TableDataset, class_names: Sequence[str] | None = None
) -> Source:
    x, y = (v.numpy(force=True) if isinstance(v, Tensor) else v for v in (x, y))
    if np.ndim(x) != 2 or np.ndim(y) not in (1, 2) or np.shape(x)[0] != np.shape(y)[0]:
        raise InputError(
            f"X must have the shape (rows, features) and y (rows,) or (rows, targets), not "
            f"{np.shape(x)} and {np.shape(y)}."
        )
    if settings.target:
        raise InputError("dataset.target: with the arrays (X, y), y is the target. Leave it out.")
    features, targets = pd.DataFrame(x), pd.DataFrame(y)
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame):
        _check_same_order(features.index, targets.index)
    names = [f"x{name}" if isinstance(name, int) else str(name) for name in features.columns]
    features = named(features, names, settings.columns)
    several = targets.shape[1] > 1
    own = [n if isinstance(n, str) else f"y{n}" if several else "y" for n in targets.columns]
    if several and class_names and len(class_names) == len(own):
        own = list(class_names)
    if both := sorted(set(own) & set(features.columns)):
        raise InputError(f"The target {both[0]!r} is also a column of X. Drop it, or rename it.")
    frame = pd.concat([features, targets.set_axis(own, axis=1).set_axis(features.index)], axis=1)
    return Source(frame, own, isinstance(x, pd.DataFrame), class_names=class_names)


def _check_same_order(x: pd.Index, y: pd.Index) -> None:
    if not x.equals(y):
        raise InputError(
            "X and y have different indexes, so their rows may not belong together. Align them "
            "or, if they are in the same order, pass y.to_numpy()."
        )


def named(frame: pd.DataFrame, names: Sequence[str], chosen: Sequence[str]) -> pd.DataFrame:
    """Under the `chosen` names if there are any, less the columns with neither name nor value."""
    names = [name.strip() for name in chosen or names]
    if len(names) != frame.shape[1]:
        raise InputError(f"dataset.columns has {len(names)} names for {frame.shape[1]} columns.")
    used = [
        at for at, name in enumerate(names) if name or frame.iloc[:, at].fillna("").ne("").any()
    ]
    names = [names[at] or f"Unnamed: {place}" for place, at in enumerate(used)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two columns are called {repeated[0]!r}. Rename one.")
    return frame.iloc[:, used].set_axis(names, axis=1)


def _usual_target(frame: pd.DataFrame) -> list[str]:
    """The one column that has a usual name. Beside an x, a y is a coordinate."""
    keys = {column_key(name): name for name in frame.columns}
    found = [keys[key] for key in _USUAL_TARGETS if key in keys]
    return found if len(found) == 1 and not {"x", "y"} <= keys.keys() else []


def aligned(test: Source, train: Source, unused: Sequence[str]) -> pd.DataFrame:
    """The test rows, under the training rows' names. `unused` columns may be absent."""
    names, own = list(train.frame.columns), list(test.frame.columns)
    if not (test.is_named and train.is_named):
        if len(own) != len(names):
            raise InputError(f"The test rows have {len(own)} columns, and not {len(names)}.")
        return test.frame.set_axis(names, axis=1)
    renamed = dict(zip(train.targets, test.targets, strict=False))
    wanted = [name for name in names if name not in unused]
    places = [
        find_column(own, name if name in own else renamed.get(name, name), "in the test rows")
        for name in wanted
    ]
    return test.frame.iloc[:, places].set_axis(wanted, axis=1)
