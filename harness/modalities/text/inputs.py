"""What a server knows of a client's texts."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from meta.params import LossFunction

from ...core.errors import InputError
from ...pretrained.calling import is_language_model, taking_tokens
from ...tasks.next_token import NextToken
from ..inputs import INPUTS, Inputs
from .tokenizing import PADDING as PADDING
from .tokenizing import load_tokenizer, tokenize


@INPUTS.register("text")
class TextInput(Inputs):
    """What a server knows of a client's texts: `count` sequences of tokens, of private lengths.

    They are held as one int64 tensor [count, longest], padded on the right with -1. The `inputs` of
    a message that was captured in a federation name the tokenizer, so they can `encode` strings and
    `decode` tokens.

    Args:
        count: How many texts the client trained on. If it is left out, a captured message supplies
            it, and otherwise it is 1.
        max_length: No sequence has more tokens.
        vocabulary: How many different tokens there are.
        tokenizer: Its name on the Hugging Face hub, or its folder.
        revision: The tokenizer's commit on the hub.
    """

    noun = "text"

    count: PositiveInt = 1
    max_length: PositiveInt | None = None
    vocabulary: PositiveInt | None = None
    tokenizer: str | None = None
    revision: str | None = None

    def __init__(self, count: int | None = None, **public: Any) -> None:
        # A count that was not given is 1, and yields to the one that a captured message reports.
        super().__init__(**public if count is None else {"count": count, **public})

    @property
    def known_count(self) -> int:
        return self.count

    def with_count(self, count: int) -> "TextInput":
        return TextInput(**self.model_dump() | {"count": count})

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (self.max_length or 1,)

    def factory_keywords(self) -> dict[str, Any]:
        sizes = {"vocab_size": self.vocabulary, "max_length": self.max_length}
        return {name: size for name, size in sizes.items() if size}

    def placeholder(self, count: int = 2) -> Tensor:
        return torch.zeros(count, min(self.max_length or 2, 2), dtype=torch.int64)

    def callable(self, model: nn.Module) -> nn.Module:
        return taking_tokens(model)

    def cross_entropy_for(self, model: nn.Module) -> LossFunction:
        return NextToken() if is_language_model(model) else super().cross_entropy_for(model)

    def load_tokenizer(self) -> Any:
        """The Hugging Face tokenizer that this names."""
        if self.tokenizer is None:
            raise InputError("This TextInput names no tokenizer, so its tokens have no text.")
        return load_tokenizer(self.tokenizer, self.revision)

    def encode(self, texts: Sequence[str], with_end: bool = False) -> Tensor:
        """Their tokens, cut to `max_length`. For next-token, a dataset sets `with_end`."""
        if isinstance(texts, str):
            raise InputError("Give a list of texts, and not one string.")
        return tokenize(self.load_tokenizer(), texts, self.max_length, with_end).tokens

    def decode(self, tokens: Tensor) -> list[str]:
        """The text of each row, without the padding and the special tokens."""
        rows = [row[row != PADDING].tolist() for row in tokens]
        tokenizer = self.load_tokenizer()
        return [tokenizer.decode(row, skip_special_tokens=True) for row in rows]
