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

    Args:
        path: A CSV, TSV, Parquet or .npz file.
        train: In place of `path`, a DataFrame or the arrays (X, y).
        test: The public rows, in any of those forms. By default, a fifth of the others.
        target: The column to predict, or several.
        ignore_columns: Those that are no features.
        categorical: Those whose values are categories, whatever they look like.
        numeric: Those whose values are amounts, though they look like ids.
        columns: The names of all columns, for a file without a header.
        header: Whether a text file's first row names the columns. By default its cells show it.
        missing: More spellings of a missing value, such as "-999".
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
