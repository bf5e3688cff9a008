"""Files, folders and objects that hold texts, each read into a DataFrame."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ...core.cell_text import column_key
from ...core.errors import InputError
from ...core.registry import SettingError
from ...core.user_files import blamed_on, read_text
from ...data.dataset import SPLIT_NAMES
from ...data.paths import check_spelling
from ..images.datasets.files import entries
from ..tables.dataset import PARQUET_SUFFIXES
from ..tables.sources import Source, named, read_parquet
from .dataset import JSON_SUFFIXES, TextDataset
from .delimited import read_delimited
from .folders import PLAIN_SUFFIXES, files_below, is_plain_text

USUAL_NAMES = ("text", "sentence", "content", "review", "tweet", "message", "comment", "utterance")

_BREAKS = {"line": r"\n", "paragraph": r"\n\s*\n"}


@dataclass(frozen=True, eq=False)
class TextSource(Source):
    """Its frame's index says how messages call each row.

    Attributes:
        settings: Those of its kind of file that reading it has used.
        classes: By column, the names of its class numbers.
        caveats: Sentences on what was left out.
    """

    settings: Sequence[str] = ()
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    caveats: Sequence[str] = ()


def read_sources(given: Sequence[Any], settings: TextDataset) -> list[TextSource]:
    """The training texts and then any test texts, from paths and objects."""
    places = [*_splits(given[0]), *given[1:]]
    if len(places) > 2:
        raise SettingError("dataset.test", "the folder holds test texts already. Keep one set.")
    sources = []
    for place in places:
        if isinstance(place, Path):
            with blamed_on(place):
                sources.append(_read_path(place, settings))
        else:
            sources.append(_read_object(place, settings))
    used = {name for source in sources for name in source.settings}
    for name in {"header", "quoted", "unit"} - used:
        if getattr(settings, name) is not None:
            whose = "plain text files" if name == "unit" else "CSV and TSV files"
            raise SettingError(f"dataset.{name}", f"this applies only to {whose}.")
    return sources


def _splits(given: Any) -> list[Any]:
    """A folder that holds only train, and validation or test, stands for those two."""
    if not (isinstance(given, Path) and given.is_dir()):
        return [given]
    meanings = {word: split for split, words in SPLIT_NAMES.items() for word in words}
    inside = [path for path in entries(given) if path.is_dir() or is_plain_text(path)]
    found = {meanings.get(path.stem.lower()): path for path in inside}
    if None in found or "train" not in found or len(found) < max(len(inside), 2):
        return [given]
    return [found["train"], found.get("validation") or found["test"]]


def _read_path(path: Path, settings: TextDataset) -> TextSource:
    suffix = path.suffix.lower()
    has_columns = settings.target or settings.columns or settings.header is not None
    if path.is_dir() or (is_plain_text(path) and not has_columns):
        return _read_plain(path, settings)
    if suffix in (*JSON_SUFFIXES, ".json"):
        return _read_object(_read_json_lines(path), settings)
    if suffix in PARQUET_SUFFIXES:
        return _read_object(read_parquet(path), settings)
    return _read_table(path, settings)


def _read_object(given: Any, settings: TextDataset) -> TextSource:
    """A DataFrame, or a Hugging Face dataset."""
    is_frame = isinstance(given, pd.DataFrame)
    frame = given if is_frame else given.with_format("pandas")[:]
    frame = named(frame, list(map(str, frame.columns)), settings.columns)
    kinds = {} if is_frame else dict(zip(frame, given.features.values(), strict=False))
    classes = {name: kind.names for name, kind in kinds.items() if hasattr(kind, "names")}
    return TextSource(frame, classes=classes)


def _read_table(path: Path, settings: TextDataset) -> TextSource:
    chosen = [name for name in (settings.text, *settings.target) if isinstance(name, str)]
    known = [*chosen, *settings.columns, *USUAL_NAMES, "label"]
    table = read_delimited(path, known, settings.header, settings.quoted)
    caveats = []
    if table.title:
        caveats.append(f"{path.name} is read from row {max(table.title) + 1}, below a title.")
    is_guessed = {*map(column_key, table.header or ())}.isdisjoint(map(column_key, known))
    if table.header and is_guessed and settings.header is None:
        caveats.append(
            f"The first row of {path.name} was taken for the columns' names. Set dataset.header "
            "to false if it is an example, and to true to end this warning."
        )
    cells = pd.DataFrame(table.texts(*range(table.width)).T, table.rows, dtype=object)
    names = table.header or [f"x{at}" for at in range(table.width)]
    frame, is_named = named(cells, names, settings.columns), bool(table.header or settings.columns)
    return TextSource(frame, is_named=is_named, settings=("header", "quoted"), caveats=caveats)


def _read_json_lines(path: Path) -> pd.DataFrame:
    records = {}
    for number, line in enumerate(read_text(path).lstrip("\ufeff").split("\n"), 1):
        if not line.strip():
            continue
        try:
            records[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large or too deep")
            raise InputError(
                f"Line {number} is not JSON ({cause}). JSON Lines has one whole object a line."
            ) from None
        if not isinstance(records[number], dict):
            raise InputError(f'Line {number} must be one object, such as {{"text": "..."}}.')
    if not records:
        raise InputError("It holds no texts.")
    return pd.DataFrame(list(records.values()), list(records), dtype=object)


def _read_plain(path: Path, settings: TextDataset) -> TextSource:
    """With the columns text and file and, where all files lie in such, folder and subfolder."""
    is_folder = path.is_dir()
    found = list(files_below(path)) if is_folder else [path]
    files = list(filter(is_plain_text, found))
    unit = settings.unit or ("file" if is_folder else "line")
    records = {}
    for file in files:
        place = file.relative_to(path if is_folder else path.parent)
        check_spelling(place)
        folders = dict(zip(("folder", "subfolder"), place.parts[:-1], strict=False))
        for label, text in _texts_in(file, unit, place.as_posix()):
            records[label] = {"text": text, "file": place.as_posix(), **folders}
    if not records:
        raise InputError(f"It holds no texts in {', '.join(PLAIN_SUFFIXES)} files.")
    caveats = []
    if others := len(found) - len(files):
        caveats.append(f"Files in {path.name} that are no plain text are left out ({others:,}).")
    frame = pd.DataFrame(list(records.values()), list(records), dtype=object)
    frame = named(frame, list(frame.columns), settings.columns)
    return TextSource(frame, settings=("unit",), caveats=caveats)


def _texts_in(file: Path, unit: str, name: str) -> Iterator[tuple[str, str]]:
    """How messages call each, and the text. Blank lines only set texts apart."""
    whole = read_text(file).lstrip("\ufeff").rstrip("\x1a").strip()
    if not whole:
        raise InputError(f"{file} is empty. Remove it.")
    texts = [whole] if unit == "file" else map(str.strip, re.split(_BREAKS[unit], whole))
    for number, text in enumerate(filter(None, texts), 1):
        yield f"{number} of {name}", text
