"""The part of a sentence's text that each of its tokens spells."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_TOKENS = 16
"""In one piece. A token may end one character and begin the next, so they can chain."""


def spelled(tokenizer: Any, tokens: Sequence[int]) -> list[str]:
    """A piece for each token. Where several make up one character, the last has it.

    A token that spells nothing, such as half a character, is shown by its number.
    """

    def decoded(start: int, stop: int) -> str:
        known = [token for token in tokens[start:stop] if token < len(tokenizer)]
        return tokenizer.decode(known, clean_up_tokenization_spaces=False)

    pieces: list[str] = []
    context = 0
    while (start := len(pieces)) < len(tokens):
        # After the piece before, since that decides whether a space comes between.
        before = decoded(context, start)
        for stop in range(start + 1, min(start + _MOST_TOKENS, len(tokens)) + 1):
            text = decoded(context, stop)
            same = takewhile(bool, map(str.__eq__, before, text))
            piece = text[sum(same) :]
            if _BROKEN not in piece:
                break
        if piece and _BROKEN not in piece:
            pieces += [""] * (stop - start - 1) + [piece]
            context = start
        else:
            pieces.append(f"⟨{tokens[start]}⟩")
            context = start + 1
    return pieces
