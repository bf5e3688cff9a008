"""Turn a user's texts into examples."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...core.cell_text import column_key, shows_decimal_comma
from ...core.errors import InputError, suggest
from ...core.randomness import numpy_stream
from ...core.registry import SettingError
from ...data.targets import held_out_fifth
from ...tasks.task import Task
from ..tables.cells import Cells, find_column
from ..tables.dataset import ASSUMED_TASK
from ..tables.loading import (
    check_classes,
    frame_digest,
    own_values,
    private_classes,
    refuse_summary_row,
)
from ..tables.sources import aligned
from ..tables.targets import read_classes, read_numbers
from .data import TextData
from .dataset import ASSUMED_NEXT_TOKEN, TextDataset
from .examples import TextExamples, next_tokens
from .inputs import TextInput
from .sources import USUAL_NAMES, TextSource
from .tokenizing import PADDING, Tokenized, load_tokenizer, tokenize

_USUAL_LENGTH = 128
_MOST_HELD_OUT = 1000
"""A language model is slow to evaluate."""


def load_texts(sources: Sequence[TextSource], settings: TextDataset, task: Task) -> TextData:
    """From the training rows and perhaps the test rows."""
    train, *tests = sources
    targets = _targets(train, settings, task)
    column = _text_column(train, settings, targets)
    listed = {_column(train, wanted, "categorical") for wanted in settings.categorical}
    if column in listed or (listed.intersection(targets) and not task.has_classes):
        raise SettingError("dataset.categorical", "it can list only classes, or clients' names.")
    others = [name for name in train.frame if name not in (column, *targets)]
    frames = [train.frame[[column, *targets]], *(aligned(test, train, others) for test in tests)]
    if not all(map(len, frames)):
        raise InputError("The training rows, or the test rows, are empty.")
    for frame in frames if targets else ():
        refuse_summary_row(frame)
    index = frames[0].index.append([f.index.map("{} of the test rows".format) for f in frames[1:]])
    rows = pd.concat([frame[[column, *targets]] for frame in frames]).set_axis(index)
    texts = Cells(column, rows[column])
    words = _strings(texts)

    target_cells = [_target_cells(name, rows[name], sources, settings) for name in targets]
    labels, class_names = np.zeros(len(rows), np.int64), targets
    if task.has_classes:
        declared = targets[0] in listed or targets[0] in train.classes
        labels, class_names = read_classes(target_cells, declared, task is not ASSUMED_TASK)
    elif targets:
        labels = read_numbers(target_cells)
    public = np.arange(len(rows)) >= len(train.frame) if tests else _held_out(labels)
    caveats = [caveat for source in sources for caveat in source.caveats]
    if task.has_classes:
        check_classes(target_cells[0], labels, public, not tests)
        if names := train.classes.get(targets[0]):
            labels, class_names = np.array(class_names, np.int64)[labels], list(names)
        elif private := [class_names[label] for label in np.setdiff1d(labels, labels[public])]:
            caveats.append(private_classes(private))
    if task is ASSUMED_NEXT_TOKEN and "label" in map(column_key, others):
        caveats.append(
            'The task is next-token, so the labels are not used. Set dataset.target = "label" to '
            'predict them, or task = "next-token" to end this warning.'
        )

    inputs, found = _tokenized(texts, words, settings, task)
    facts = {"column": column, "targets": targets, **_counts(found, inputs)}
    if facts["truncated_texts"]:
        caveats.append(
            "{truncated_texts:,} of {texts:,} texts were cut to {max_length:,} tokens, and lost "
            "{truncated_tokens:,} tokens in all. To keep more, raise dataset.max_length.".format(
                **facts
            )
        )
    every = next_tokens(found.tokens) if task.per_token else torch.from_numpy(labels)
    examples = TextExamples(found.tokens, every, inputs)
    private_rows = train.frame[~public[: len(train.frame)]]
    return TextData(
        examples.subset(torch.from_numpy(~public)),
        examples.subset(torch.from_numpy(public)),
        class_names,
        partial(own_values, private_rows, None, listed),
        facts,
        frame_digest(train.frame[others]),
        None if tests else public,
        caveats,
    )


def _targets(source: TextSource, settings: TextDataset, task: Task) -> list[str]:
    names = list(source.frame.columns)
    if task.per_token and settings.target:
        raise SettingError("dataset.target", "next-token predicts the text itself. Leave this out.")
    if not (task.per_token or settings.target):
        raise InputError(f"Set dataset.target to the column to predict. {suggest('', names)}")
    targets = [_column(source, wanted, "target") for wanted in settings.target]
    if len(set(targets)) < len(targets):
        raise InputError("dataset.target names a column twice.")
    return targets


def _column(source: TextSource, wanted: str | int, setting: str) -> str:
    names = list(source.frame.columns)
    try:
        return names[find_column(names, wanted, f"dataset.{setting}")]
    except InputError as error:
        if source.is_named:
            raise
        raise InputError(
            f"{error} No header names the columns, so give a position, such as 0 for the first and "
            "-1 for the last, or name them in dataset.columns."
        ) from None


def _text_column(source: TextSource, settings: TextDataset, targets: list[str]) -> str:
    if settings.text is not None:
        if (name := _column(source, settings.text, "text")) in targets:
            raise InputError(f"The column {name!r} cannot be both the text and the target.")
        return name
    free = [name for name in source.frame if name not in targets]
    usual = {name for name in free if column_key(name) in USUAL_NAMES}
    wordy = {name for name in free if _has_words(source.frame[name])}
    # A column called "review" may hold ids, so a name and the cells must not disagree.
    found = [name for name in free if column_key(name) == "text"]
    found = found or list(usual & wordy or usual | wordy)
    if len(found) != 1:
        choices = suggest("", source.frame.columns)
        raise InputError(f"Set dataset.text to the column that holds the texts. {choices}")
    return found[0]


def _has_words(values: pd.Series) -> bool:
    """Whether most values have several, which ids and classes seldom do."""
    several = (isinstance(value, str) and len(value.split(None, 1)) > 1 for value in values)
    return 2 * sum(several) > len(values)


def _strings(cells: Cells) -> list[str]:
    values = cells.values.astype(object).where(cells.values.notna(), "").tolist()
    faults: dict[str, Callable[[Any], Any]] = {
        "this is no text. Give each row one string.": lambda v: not isinstance(v, str),
        "the text is empty. Fill it in, or remove the row.": lambda v: not v.strip(),
        "the text holds half of a Unicode character.": re.compile("[\ud800-\udfff]").search,
    }
    for cause, has_it in faults.items():
        if (wrong := np.array([bool(has_it(value)) for value in values])).any():
            raise cells.error(wrong, cause)
    return values


def _target_cells(
    name: str, values: pd.Series, sources: Sequence[TextSource], settings: TextDataset
) -> Cells:
    has_commas = any(isinstance(value, str) and shows_decimal_comma(value) for value in values)
    cells = Cells(name, values, settings.decimal or ("," if has_commas else None))
    if (nested := np.array([not pd.api.types.is_scalar(value) for value in values])).any():
        raise cells.error(nested, "a target is one value. Give each of several a column.")
    listed = [source.classes.get(name) for source in sources]
    if listed[0] and listed[-1] and listed[0] != listed[-1]:
        raise InputError("The training and test sets list different classes.")
    if listed[0] and (unknown := ~values.isin(range(len(listed[0]))).to_numpy()).any():
        raise cells.error(
            unknown,
            f"{cells.texts[unknown][0]!r} is none of the {len(listed[0])} classes' numbers. A "
            "split whose labels are hidden has -1, so pass another.",
        )
    return cells


def _held_out(labels: np.ndarray) -> np.ndarray:
    held_out = held_out_fifth(labels)
    spare = numpy_stream(0, "test texts").permutation(np.flatnonzero(held_out))[_MOST_HELD_OUT:]
    held_out[spare] = False
    return held_out


def _tokenized(
    cells: Cells, texts: list[str], settings: TextDataset, task: Task
) -> tuple[TextInput, Tokenized]:
    if settings.tokenizer is None:
        raise SettingError(
            "dataset.tokenizer",
            "this model brings none, so give a name on the Hugging Face hub, or a folder.",
        )
    tokenizer = load_tokenizer(settings.tokenizer, settings.revision)
    max_length = settings.max_length or int(min(_USUAL_LENGTH, tokenizer.model_max_length))
    found = tokenize(tokenizer, texts, max_length, with_end=task.per_token)
    lengths = (found.tokens != PADDING).sum(1).numpy()
    if (empty := lengths <= tokenizer.num_special_tokens_to_add()).any():
        raise cells.error(empty, "the tokenizer finds no token in this text. Remove the row.")
    public: dict[str, Any] = {"tokenizer": settings.tokenizer, "revision": settings.revision}
    return TextInput(max_length=max_length, vocabulary=len(tokenizer), **public), found


def _counts(found: Tokenized, inputs: TextInput) -> dict[str, Any]:
    return {
        "texts": len(found.tokens),
        "tokens": int((found.tokens != PADDING).sum()),
        "max_length": inputs.max_length,
        "truncated_texts": int(np.count_nonzero(found.lost)),
        "truncated_tokens": int(found.lost.sum()),
    }
