"""The settings of a table that a user brings."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import field_serializer, field_validator, model_validator

from ...core.errors import InputError
from ...core.registry import SettingError
from ...core.user_files import blamed_on
from ...data.dataset import DATASETS, Dataset
from ...data.paths import DataPath, locate
from ...tasks.classification import Classification
from ...tasks.task import Task
from .data import TableData

PARQUET_SUFFIXES = (".parquet", ".pq")
_SUFFIXES = (".csv", ".tsv", ".tab", ".data", *PARQUET_SUFFIXES)

ASSUMED_TASK = Classification()
"""This very object is the task where the user names none, so that a doubtful target is refused."""

Columns = tuple[int | str, ...]


@dataclass(frozen=True, eq=False)
class _InMemory:
    """A DataFrame or a pair (X, y). Settings are compared, and these do not compare as one."""

    table: Any


def _is_table(value: Any) -> bool:
    if isinstance(value, tuple | list):
        # A Hugging Face dataset has a shape too, and is no array.
        has_x = len(value) == 2 and hasattr(value[0], "shape")
        return has_x and not hasattr(type(value[0]), "column_names") and not _are_two_tables(value)
    return hasattr(value, "columns") and hasattr(value, "iloc")


def _are_two_tables(value: Any) -> bool:
    """Training and test rows: two pairs, or two DataFrames that have a column in common."""
    if not (isinstance(value, tuple | list) and len(value) == 2 and all(map(_is_table, value))):
        return False
    first, second = (set(getattr(part, "columns", ["X"])) for part in value)
    return not first.isdisjoint(second)


@DATASETS.register("table")
class TableDataset(Dataset):
    """Rows of numbers and categories. A column is given by its name, or by its position from 0.

    Names work in any letter case, and -1 is the last column. A path that ends in `.csv`, `.tsv`,
    `.tab`, `.data`, `.parquet` or `.pq` is known as a table, and so is an `.npz` of flat rows. From
    Python, `dataset=` also takes a DataFrame, the arrays `(X, y)`, or a `(train, test)` pair of
    either. A DataFrame's index is no feature, and sparse matrices are not read. Unless you set
    them, a table brings `mlp` with `widths=[64, 64]`, 30 rounds, and SGD at 0.05 on batches of 16.

    **Files.** A text file may have up to 512 MiB, and Parquet needs the extra `parquet`. The
    separator and the encoding are detected. A title above the header, empty rows and spaces around
    cells are passed over, and so is a full stop that ends every label of a file. A first column
    with no name is taken for a saved index, and left out with a warning.

    **Targets.** `classification` and `binary` take one column, each of whose values is a class.
    `regression` takes one or more columns of numbers, and `multilabel` several columns of 0 and 1,
    or of yes and no. A target with fractions is never taken for classes, and one with more than 50
    values only if you name the task. Listing it in `categorical` settles both.

    **Features.** A number becomes `(value - mean) / scale`, and a missing one becomes the mean. If
    any test row lacks a value, a second feature marks the missing ones. A column of categories
    becomes one feature for each that the test rows have, "(missing)" included, and one called
    "(other)" for the rest.

    Means, scales and categories come from scikit-learn's `StandardScaler` and `OneHotEncoder`,
    fitted on the test rows alone. Those count as public, so the encoding spends no epsilon. Only
    the list of classes also draws on clients' rows, and if that adds a class, the run warns that no
    epsilon covers it. Each round's line has the encoding under `table`, with counts of the
    categories that became "(other)" and of the missing numbers. Those counts come from clients'
    rows, and no epsilon covers them.

    **What is refused.** Each message names the column, any row, and the setting that settles it.

    - Ids and row numbers: whole numbers that count up, or under a name such as `patient_id`.
    - Free text: more than 100 different values, or ten or more that mostly do not repeat.
    - Text among numbers, thousands separators, sums of money, percentages, dates and infinities.
    - Categories that differ only in case, spacing or a full stop, such as "Male" and "male".
    - Real targets that single precision would blur by over 1% of their standard deviation, as it
      may timestamps.
    - A missing target, a test class that no training row has, and a last row called "Total".

    Args:
        path: A CSV, TSV, Parquet or .npz file.
        train: In place of `path`, a DataFrame or the arrays (X, y).
        test: The public rows, in any of those forms. Columns are matched by name. By default they
            are a fifth of the rows, the same in every run.
        target: The column to predict, or several. By default it is the one called `target`,
            `label`, `class` or `y`.
        ignore_columns: Columns that are no features.
        categorical: Columns whose values are categories, whatever they look like. Codes such as
            postcodes count as amounts unless they are listed here.
        numeric: Columns whose values are amounts, though they look like ids.
        columns: The names of all columns, for a file without a header. Otherwise they are `x0`,
            `x1` and so on.
        header: Whether a text file's first row names the columns. By default its cells show it.
        missing: More spellings of a missing value, such as "-999". An empty cell, "?", "NA", "N/A",
            "NaN" and "null" always count.
        decimal: The decimal mark, where the numbers leave it in doubt.
        arrays: In an .npz file, the names of X and y, then of any test ones.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "task": ASSUMED_TASK,
        "model": {"name": "mlp", "widths": (64, 64)},
        "rounds": 30,
        "training": {"batch_size": 16, "optimizer": {"optimizer": "sgd", "learning_rate": 0.05}},
    }

    path: DataPath | None = None
    train: _InMemory | None = None
    test: _InMemory | DataPath | None = None
    target: Columns = ()
    ignore_columns: Columns = ()
    categorical: Columns = ()
    numeric: Columns = ()
    columns: tuple[str, ...] = ()
    header: bool | None = None
    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    arrays: tuple[str, str] | tuple[str, str, str, str] | None = None

    @field_validator("train", "test", mode="before")
    @classmethod
    def _held(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("<"):
            raise ValueError("a run does not store a table that came from Python. Pass it again.")
        if not (isinstance(value, _InMemory | str | Path | None) or _is_table(value)):
            raise ValueError(f"must be a DataFrame or the arrays (X, y), not {type(value)}.")
        return _InMemory(value) if _is_table(value) else value

    @field_serializer("train", "test", when_used="json-unless-none")
    def _title(self, value: _InMemory | Path) -> str:
        return f"<{type(value.table).__name__}>" if isinstance(value, _InMemory) else str(value)

    @field_validator("target", mode="before")
    @classmethod
    def _one_or_more(cls, names: Any) -> Any:
        return (names,) if isinstance(names, str | int) else names

    @field_validator("ignore_columns", "categorical", "numeric", "columns", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return names.split(",") if isinstance(names, str) else cls._one_or_more(names)

    @field_validator("missing", mode="before")
    @classmethod
    def _spellings(cls, values: Any) -> Any:
        return list(map(str, values if isinstance(values, list | tuple) else [values]))

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.train is None):
            raise SettingError("path", "give either a file, or a DataFrame or (X, y) as train.")
        suffixes = {p.suffix.lower() for p in (self.path, self.test) if isinstance(p, Path)}
        if self.arrays and ".npz" not in suffixes:
            raise SettingError("arrays", "only an .npz file has them.")
        if self.header is not None and suffixes <= {".npz", *PARQUET_SUFFIXES}:
            raise SettingError("header", "only a text file has one.")
        return self

    @classmethod
    def recognise(cls, value: Any) -> "TableDataset | None":
        if isinstance(value, str | Path):
            is_file = Path(value).suffix.lower() in _SUFFIXES and not Path(value).is_dir()
            return cls(path=value) if is_file else None
        if _are_two_tables(value):
            return cls(train=value[0], test=value[1])
        return cls(train=value) if _is_table(value) else None

    def without_feature(self, column: str) -> "TableDataset":
        ignored = tuple(dict.fromkeys([*self.ignore_columns, column]))
        return self.model_copy(update={"ignore_columns": ignored})

    def load(self, root: Path) -> TableData:
        return self.load_for(root, ASSUMED_TASK)

    def load_for(self, root: Path, task: Task) -> TableData:
        # Imported late, so that a run on other data does not wait for pandas.
        from .loading import load_table
        from .sources import read_file, read_object

        sources = []
        for given in (self.path, self.train, self.test):
            if isinstance(given, Path):
                sources += read_file(locate(given, root), self)
            elif given is not None:
                sources.append(read_object(given.table, self))
        if len(sources) > 2:
            raise InputError("dataset.test: an .npz file holds test rows already. Keep one set.")
        with blamed_on(locate(self.path, root)) if self.path else nullcontext():
            return load_table(sources, self, task)
