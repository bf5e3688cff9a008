"""Turn texts into tokens, with a Hugging Face tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.errors import InputError, import_extra
from ...core.memory import check_memory

PADDING = -1
"""Fills each row of tokens on the right, up to the longest."""

_TEXTS_AT_ONCE = 1000


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    """From a folder, the local cache or else the hub. Code that comes with it is never run."""
    import_extra("transformers", "text", "Reading text")
    files = sorted(Path(source).glob("*"))
    return _loaded(source, revision, tuple(file.stat().st_mtime_ns for file in files))


@lru_cache(maxsize=4)
def _loaded(source: str, revision: str | None, _: tuple[int, ...]) -> Any:
    from transformers import AutoTokenizer

    failure: Exception | str = ""
    for is_local in (True, False):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                source, revision=revision, trust_remote_code=False, local_files_only=is_local
            )
        except Exception as error:  # The libraries raise many kinds for a file that they lack.
            failure = error
            continue
        # Given a model's config alone, transformers makes a tokenizer that knows no words.
        if len(tokenizer) > len(tokenizer.all_special_ids):
            tokenizer.truncation_side = "right"
            return tokenizer
        failure = "It has no vocabulary."
    raise InputError(
        f"The tokenizer {source!r} cannot be loaded. Check its name and the network, or set "
        f"dataset.tokenizer to a folder that holds one. {str(failure).strip().splitlines()[0]}"
    )


@dataclass(frozen=True, eq=False)
class Tokenized:
    """`tokens` are [count, longest], and `lost` counts those that were cut off each text."""

    tokens: Tensor
    lost: np.ndarray


def tokenize(
    tokenizer: Any, texts: Sequence[str], max_length: int | None, with_end: bool = False
) -> Tokenized:
    """With the tokenizer's special tokens, which survive a cut.

    Args:
        with_end: A text that is not cut gets the end token, if the tokenizer has one.
    """
    special = tokenizer.num_special_tokens_to_add()
    if max_length is not None and max_length <= special + with_end:
        raise InputError(f"max_length: {max_length} leaves no room for a text. Raise it.")
    end = [tokenizer.eos_token_id] if with_end and tokenizer.eos_token_id is not None else []
    rows, lost = [], []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = list(texts[start : start + _TEXTS_AT_ONCE])
        for text, whole in zip(part, tokenizer(part, verbose=False)["input_ids"], strict=True):
            kept = whole
            if max_length is not None and len(whole) > max_length:
                kept = tokenizer(text, truncation=True, max_length=max_length)["input_ids"]
            lost.append(len(whole) - len(kept))
            is_open = len(whole) > special and whole[-1:] != end
            rows.append(np.array((kept + end * is_open)[:max_length], np.int32))
    shape = len(rows), max(map(len, rows), default=0)
    what = f"{shape[0]:,} texts of up to {shape[1]:,} tokens"
    check_memory(40 * shape[0] * shape[1], what, "Lower dataset.max_length.")
    tokens = np.full(shape, PADDING, np.int64)
    for at, row in enumerate(rows):
        tokens[at, : len(row)] = row
    return Tokenized(torch.from_numpy(tokens), np.array(lost, np.int64))
