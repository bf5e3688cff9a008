"""Texts as lists of tokens, and as the padded tensor that a model and a `Reconstruction` take."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from harness.modalities.text.inputs import PADDING

Text = tuple[int, ...]

_TOKENS_AT_ONCE = 192
"""Enough for fast products, and few enough for texts of like length."""


def padded(texts: Sequence[Text], count: int) -> Tensor:
    """With empty rows for the texts that are missing."""
    tokens = torch.full((count, max(map(len, texts), default=0) or 1), PADDING)
    for row, text in enumerate(texts):
        tokens[row, : len(text)] = torch.tensor(text)
    return tokens


def batches(tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The numbers of a few texts of like length, and their tokens with little padding."""
    lengths, order = (tokens != PADDING).sum(1).sort(descending=True, stable=True)
    start = 0
    while start < len(order):
        longest = int(lengths[start])
        alike = int((4 * lengths[start:] >= 3 * longest).sum())
        size = max(1, min(_TOKENS_AT_ONCE // longest, max(alike, 32 // longest)))
        index = order[start : start + size]
        yield index, tokens[index, :longest]
        start += size


def with_loose(texts: Sequence[Text], loose: Sequence[int], count: int, longest: int) -> list[Text]:
    """`texts`, with tokens of no known place in the spare rows, or else after the last texts."""
    rows, rest = [*texts, *[()] * (count - len(texts))], tuple(loose)
    spare = count - len(texts)
    most = min(math.ceil(len(rest) / spare), longest) if spare else longest
    for row in reversed(range(count)):
        room = max((longest if rows[row] else most) - len(rows[row]), 0)
        rows[row], rest = rows[row] + rest[:room], rest[room:]
    return rows
