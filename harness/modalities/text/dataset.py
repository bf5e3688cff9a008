"""The settings of texts that a user brings."""

import sys
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import PositiveInt, field_serializer, field_validator, model_validator

from ...core.errors import InputError
from ...core.registry import SettingError
from ...core.user_files import blamed_on
from ...data.dataset import DATASETS, Dataset
from ...data.paths import DataPath, locate
from ...models.architecture import MODELS, Architecture
from ...tasks.next_token import NextToken
from ...tasks.task import TASKS, Task
from ..tables.dataset import ASSUMED_TASK, Columns
from .data import TextData
from .folders import PLAIN_SUFFIXES, holds_only_texts

JSON_SUFFIXES = (".jsonl", ".ndjson")
ASSUMED_NEXT_TOKEN = NextToken()
"""This very object is the task where the user names neither a task nor a target."""

_OWN_SETTINGS = {"text", "tokenizer", "max_length", "unit", "quoted"}
_MODEL = {"name": "pretrained", "source": "distilbert/distilgpt2", "lora": {"rank": 8}}
_RATE, _RATE_OF_WHOLE_MODEL = 2e-3, 5e-5


@dataclass(frozen=True, eq=False)
class _InMemory:
    """A DataFrame or a Hugging Face dataset. Settings are compared, and these do not compare."""

    table: Any


def _is_hugging_face(value: Any, kind: str) -> bool:
    """Whoever holds such an object has imported its library, and nobody else should wait."""
    return isinstance(value, getattr(sys.modules.get("datasets"), kind, ()))


def _is_table(value: Any) -> bool:
    is_frame = hasattr(value, "columns") and hasattr(value, "iloc")
    return is_frame or _is_hugging_face(value, "Dataset")


@DATASETS.register("text")
class TextDataset(Dataset):
    """Texts, with a target each or for next-token prediction. Columns go by name or position.

    It needs the extra `text`. Unless you set them, texts bring distilgpt2 with LoRA of rank 8,
    three rounds, and Adam at 0.002 on batches of 16. A model that you name has LoRA only if you ask
    for it, and without LoRA the default rate is 0.00005. If you change the optimizer, give its rate
    too.

    **Sources.** JSON Lines, a `.txt` file, a folder of `.txt` or `.md` files without images, and a
    Hugging Face `Dataset`, `(train, test)` pair or `DatasetDict` are known as text. A CSV, TSV or
    Parquet file or a DataFrame is a table unless you set `text`, or name this dataset. A file may
    have up to 512 MiB, and a streaming dataset is not read.

    A cell of a CSV or TSV loses the spaces around it, and its accents are composed (Unicode NFC).
    JSON Lines keeps a text exactly. Plain text files have the columns `text` and `file`. In a
    folder they also have `folder` and `subfolder`, the first two levels below it, which can be the
    target or name the clients. A `DatasetDict`, or a folder that holds only `train` and
    `validation` or `test`, brings its own test set, which is the validation split if there is one.

    An example is one text, so join a pair of sentences into one column yourself. A long text is
    cut, and not split into several examples. If any is cut, the run warns, and each round's line
    has `truncated_texts` and `truncated_tokens` under `text`. Those counts come from clients'
    texts, and no epsilon covers them.

    **Training.** The model gets one int64 tensor [count, longest], padded on the right with -1, and
    a Hugging Face model is given its attention mask from that.

    - The `next-token` loss is the mean over a batch's tokens, as Hugging Face's is with
      `labels=input_ids`. A text gets the tokenizer's end token if `max_length` leaves room.
    - The server weights a client by its number of texts, and not of tokens.
    - In each round, a client puts texts of like length in one batch, and takes the batches in
      random order. A message's truth holds the texts in that order.
    - The last round's `client_scores` rest on about 512 texts in all, or on up to 8 for each client
      if that is more.
    - DP-SGD draws each text independently, whatever its length, and clips the gradient of that
      text's own mean loss. Its epsilon covers one text, and not all that one person wrote.

    **What is refused.** Each message names the file and any row.

    - An empty text, a missing target or column, and a tokenizer that cannot be loaded.
    - Quotes that could make one row of several, until you set `quoted`. A TSV whose quotes do not
      pair up is read as it stands, with its quotes as part of the texts.
    - A CSV whose texts have commas and no quotes.

    Args:
        path: A CSV, TSV, JSON Lines, Parquet or text file, or a folder of text files.
        train: In place of `path`, a Hugging Face `Dataset` or a DataFrame.
        test: The public texts, in any of those forms. By default a fifth, up to 1,000.
        text: The column of texts. By default one with a usual name, or the only one with words.
        target: The column to predict, or several. Without one, the task is next-token.
        categorical: Columns of classes or clients in which every spelling is one of its own.
        columns: The names of all columns, for a file without a header.
        header: Whether a CSV's or TSV's first row names the columns. By default its cells show it.
        quoted: Whether quotes in such a file enclose cells, where the file leaves that in doubt.
        decimal: The decimal mark of the targets, where they leave it in doubt.
        unit: What one text is in text files. By default a line, and in a folder a file.
        tokenizer: Its name on the Hugging Face hub, or its folder. By default the model's.
        revision: The tokenizer's branch, tag or commit.
        max_length: Longer texts are cut to this many tokens. By default 128, or what the
            tokenizer allows if that is less.
    """

    breadth = 8

    path: DataPath | None = None
    train: _InMemory | None = None
    test: _InMemory | DataPath | None = None
    text: int | str | None = None
    target: Columns = ()
    categorical: Columns = ()
    columns: tuple[str, ...] = ()
    header: bool | None = None
    quoted: bool | None = None
    decimal: Literal[".", ","] | None = None
    unit: Literal["file", "paragraph", "line"] | None = None
    tokenizer: str | None = None
    revision: str | None = None
    max_length: PositiveInt | None = None

    @field_validator("train", "test", mode="before")
    @classmethod
    def _held(cls, value: Any) -> Any:
        if isinstance(value, str) and value.startswith("<"):
            raise ValueError("a run does not store texts that came from Python. Pass them again.")
        if not (isinstance(value, _InMemory | str | Path | None) or _is_table(value)):
            raise ValueError(f"must be a Hugging Face Dataset or a DataFrame, not {type(value)}.")
        return _InMemory(value) if _is_table(value) else value

    @field_serializer("train", "test", when_used="json-unless-none")
    def _title(self, value: _InMemory | Path) -> str:
        return f"<{type(value.table).__name__}>" if isinstance(value, _InMemory) else str(value)

    @field_validator("target", "categorical", mode="before")
    @classmethod
    def _one_or_more(cls, names: Any) -> Any:
        return () if names is None else (names,) if isinstance(names, str | int) else names

    @field_validator("columns", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return names.split(",") if isinstance(names, str) else names

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _anchored(cls, name: Any) -> Any:
        """A folder is stored by a path that holds anywhere."""
        is_folder = isinstance(name, str | Path) and name and Path(name).expanduser().is_dir()
        return (
            str(Path(name).expanduser().resolve()) if is_folder or isinstance(name, Path) else name
        )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is None) == (self.train is None):
            raise SettingError("path", "give either a file or a folder, or an object as train.")
        if self.revision and not self.tokenizer:
            raise SettingError("revision", "this is the tokenizer's, so name that too.")
        return self

    @classmethod
    def recognise(cls, value: Any) -> "TextDataset | None":
        if isinstance(value, str | Path):
            path = Path(value).expanduser()
            is_file = path.suffix.lower() in (*JSON_SUFFIXES, *PLAIN_SUFFIXES) and not path.is_dir()
            return cls(path=value) if is_file or (value and holds_only_texts(path)) else None
        first = value[0] if isinstance(value, tuple | list) and len(value) == 2 else value
        return cls(**_sources(value)) if _is_hugging_face(first, "Dataset") else None

    @classmethod
    def claim(cls, table: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """Any file or table for which there is a setting that only texts have."""
        name = table if _is_hugging_face(table, "DatasetDict") else table.get("name")
        settings = {} if name is table else {k: v for k, v in table.items() if k != "name"}
        if name is None or (isinstance(name, str) and name in DATASETS):
            return None
        is_ours = _is_hugging_face(name, "DatasetDict") or not _OWN_SETTINGS.isdisjoint(settings)
        return _sources(name) | settings if is_ours else None

    def defaults_for(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults: dict[str, Any] = {"task": ASSUMED_TASK if self.target else ASSUMED_NEXT_TOKEN}
        model, rate = given.get("model", {}), _RATE
        # Only where the user names no model, or theirs would get LoRA that they did not ask for.
        if isinstance(model, Mapping) and "source" not in model and "name" not in model:
            defaults["model"] = _MODEL
            model = _MODEL | dict(model)
        elif isinstance(model, Mapping) and "name" not in model:
            model = defaults["model"] = {"name": "pretrained", **model}
        with suppress(InputError):  # The settings' own validators raise it again.
            if not self.target and not TASKS.resolve(given.get("task", "next-token")).per_token:
                defaults["dataset"] = self.model_copy(update={"target": ("label",)})
            if getattr(MODELS.resolve(model), "lora", True) is None:
                rate = _RATE_OF_WHOLE_MODEL
        optimizer = {"optimizer": "adam", "learning_rate": rate}
        return defaults | {"rounds": 3, "training": {"batch_size": 16, "optimizer": optimizer}}

    def for_model(self, model: Architecture) -> "TextDataset":
        if self.tokenizer or (own := model.tokenizer()) is None:
            return self
        return self.model_copy(update={"tokenizer": own[0], "revision": own[1]})

    def with_client_folders(self, layout: str) -> "TextDataset":
        if layout != "client/class":
            raise InputError('partition: for texts, choose "column" with the column "subfolder".')
        return self

    def load(self, root: Path) -> TextData:
        return self.load_for(root, self.defaults_for({})["task"])

    def load_for(self, root: Path, task: Task) -> TextData:
        # Imported late, so that a run on other data does not wait for pandas.
        from .loading import load_texts
        from .sources import read_sources

        given = [self.path or self.train, self.test]
        places = [locate(g, root) if isinstance(g, Path) else g.table for g in given if g]
        sources = read_sources(places, self)
        with blamed_on(places[0]) if self.path else nullcontext():
            return load_texts(sources, self, task)


def _sources(value: Any) -> dict[str, Any]:
    """The settings that a path, an object, a pair of them or a `DatasetDict` stands for."""
    if _is_hugging_face(value, "DatasetDict"):
        if "train" not in value:
            raise SettingError("dataset", f"it has no split 'train', only {list(value)}.")
        tests = (value[split] for split in ("validation", "test") if split in value)
        return {"train": value["train"], "test": next(tests, None)}
    train, test = value if isinstance(value, tuple | list) and len(value) == 2 else (value, None)
    return {"path" if isinstance(train, str | Path) else "train": train, "test": test}
