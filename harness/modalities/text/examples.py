"""Sequences of tokens, and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from meta import Params
from meta.params import Batch

from ...core.errors import InputError
from ...tasks.task import IGNORED
from ..examples import Examples, Index
from .inputs import PADDING, TextInput

MAX_POOL_TEXTS = 2000
MAX_POOL_BYTES = 2 * 2**20
_TOKENS_EVALUATED_AT_ONCE = 512
"""Each may get a score for every token of the vocabulary."""


@dataclass(frozen=True, eq=False)
class TextExamples(Examples):
    """Texts as the model takes them, and the target of each.

    Attributes:
        tokens: int64 [count, longest], padded on the right with -1.
        labels: One target for each text or, in the shape of `tokens`, one for each token.

    Examples:
        >>> texts = TextExamples.for_next_token(torch.tensor([[5, 6, 7], [8, 9, -1]]))
        >>> texts.batch(slice(1, 2))
        (tensor([[8, 9]]), tensor([[   9, -100]]))
    """

    tokens: Tensor
    labels: Tensor
    inputs: TextInput = field(default_factory=TextInput)

    def __post_init__(self) -> None:
        tokens = self.tokens
        if tokens.dtype != torch.int64 or tokens.dim() != 2:
            raise InputError(
                f"Tokens must be int64 of the shape [count, longest], not {tokens.dtype} of the "
                f"shape {list(tokens.shape)}."
            )
        if len(self.labels) != len(tokens):
            raise InputError(f"There are {len(self.labels)} targets for {len(tokens)} texts.")
        if (tokens < PADDING).any() or ((tokens[:, :-1] < 0) & (tokens[:, 1:] >= 0)).any():
            raise InputError(f"Tokens must be padded with {PADDING}, and only on the right.")
        if (empty := self.lengths == 0).any():
            raise InputError(f"Text {int(empty.nonzero()[0])} has no tokens.")

    @classmethod
    def for_next_token(cls, tokens: Tensor, inputs: TextInput | None = None) -> Self:
        """With each token's successor as its target."""
        return cls(tokens, next_tokens(tokens), inputs or TextInput())

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        tokens, labels = [part.tokens for part in parts], [part.labels for part in parts]
        targets = stacked(labels, IGNORED) if parts[0].labels_each_token else torch.cat(labels)
        return cls(stacked(tokens), targets, parts[0].inputs)

    @property
    def lengths(self) -> Tensor:
        return (self.tokens != PADDING).sum(1)

    @property
    def labels_each_token(self) -> bool:
        return self.labels.shape == self.tokens.shape and not self.labels.is_floating_point()

    def __len__(self) -> int:
        return len(self.tokens)

    def subset(self, index: Index) -> "TextExamples":
        return TextExamples(self.tokens[index], self.labels[index], self.inputs)

    def batch(self, index: Index = slice(None)) -> Batch:
        tokens, labels = self.tokens[index], self.labels[index]
        longest = int((tokens != PADDING).any(0).sum())
        if self.labels_each_token:
            labels = labels[:, :longest].contiguous()
        return tokens[:, :longest].contiguous(), labels

    def to(self, device: torch.device) -> "TextExamples":
        return TextExamples(self.tokens.to(device), self.labels.to(device), self.inputs)

    def description(self) -> TextInput:
        return self.inputs.with_count(len(self))

    def truth(self) -> Params:
        return dict(zip(("inputs", "labels"), self.batch(), strict=True))

    def evaluation_batches(self) -> list[Index]:
        """Texts of like length, up to a number of tokens with the padding."""
        lengths, order = self.lengths.cpu().sort(descending=True, stable=True)
        batches: list[Index] = []
        start = 0
        while start < len(order):
            stop = start + max(_TOKENS_EVALUATED_AT_ONCE // int(lengths[start]), 1)
            batches.append(order[start:stop])
            start = stop
        return batches

    def in_batches(self, schedule: Sequence[slice], generator: torch.Generator) -> "TextExamples":
        """Each batch gets texts of like length, so that little of it is padding.

        Which batch gets the short ones is drawn, or every round would end on the longest.
        """
        cuts = list({cut.start: cut for cut in schedule}.values())
        turns = torch.randperm(len(cuts), generator=generator).tolist()
        sizes = [cuts[turn].stop - cuts[turn].start for turn in turns]
        order = torch.empty(len(self), dtype=torch.int64)
        by_length = self.lengths.cpu().argsort(stable=True)
        for turn, members in zip(turns, by_length.split(sizes), strict=True):
            order[cuts[turn]] = members.sort().values  # A rule may cut a batch in halves.
        return self.subset(order)

    def fingerprints(self) -> list[bytes]:
        return [row[row != PADDING].tobytes() for row in self.tokens.cpu().numpy()]


def next_tokens(tokens: Tensor) -> Tensor:
    """The token after each, or `IGNORED` at the end of a text and in the padding."""
    following = pad(tokens[..., 1:], (0, 1), value=PADDING)
    return following.where(following != PADDING, IGNORED)


def stacked(parts: Sequence[Tensor], padding: int = PADDING) -> Tensor:
    """The rows of all the parts, padded to the widest."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([pad(part, (0, width - part.shape[1]), value=padding) for part in parts])


def text_knowledge(public: TextExamples) -> Params:
    """A pool of public texts that is small enough for every truth file."""
    size = max(1, min(len(public), MAX_POOL_TEXTS, MAX_POOL_BYTES // public.tokens[0].nbytes))
    return {"pool": public.batch(torch.arange(size) * len(public) // size)[0]}
