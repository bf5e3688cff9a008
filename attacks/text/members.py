"""The pairs of token and position that lie in the span at a local site."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .dictionary import Dictionary
from .spans import Span, sketched

_POSITIONS_AT_ONCE = 64
_SAMPLED = 256
_MOST_RESIDUAL = 0.15
_LEAST_GAP = 2.0
_SURPRISE = 14.0
"""A gap counts if chance would leave one as wide with a probability below `exp(-14)`."""


@dataclass(frozen=True, eq=False)
class Members:
    """Tokens that the update shows, and where each may have stood.

    Attributes:
        tokens: Each once.
        places: [tokens, positions], true where a token may have stood. None means anywhere.
        is_exact: They stand clear of all other tokens.
    """

    tokens: Tensor
    places: Tensor | None = None
    is_exact: bool = False

    def only(self, kept: Tensor) -> "Members | None":
        """Those in this mask, if there are any."""
        places = None if self.places is None else self.places[kept]
        return Members(self.tokens[kept], places, self.is_exact) if kept.any() else None

    def at(self, position: int) -> Tensor:
        if self.places is None:
            return self.tokens
        return self.tokens[self.places[:, position : position + 1].any(1)]


class PairResiduals:
    """How far pairs are from a span, beside the typical token at the same position."""

    def __init__(self, dictionary: Dictionary, span: Span) -> None:
        shift = normalize(dictionary.shift @ span.residual, dim=0)
        self.matrix = span.residual - torch.outer(span.residual @ shift, shift)
        self._dictionary = dictionary
        step = math.ceil(len(dictionary.tokens) / _SAMPLED)
        self._sample = dictionary.tokens[::step]

    @property
    def freedom(self) -> float:
        """In about how many directions a wrong token misses the span."""
        missed = self._sample @ self.matrix
        squares = torch.linalg.svdvals(missed).double().square()
        return float(squares.sum().square() / squares.square().sum().clamp(min=1e-300))

    def scan(self) -> tuple[Tensor, int]:
        """Roughly each token's least residual, and a length past which no text seems to go."""
        matrix = sketched(self.matrix, 64)
        tokens, sample = self._dictionary.tokens @ matrix, self._sample @ matrix
        positions = self._dictionary.positions
        if not self._dictionary.has_positions:
            return _relative(tokens, sample, positions[:1] @ matrix)[:, 0], len(positions)
        least, length = torch.full((len(tokens),), math.inf), 0
        for some in (positions @ matrix).split(_POSITIONS_AT_ONCE):
            table = _relative(tokens, sample, some)
            least, length = least.minimum(table.amin(1)), length + len(some)
            if table[:, -1].min() > _MOST_RESIDUAL:
                break
        return least, length

    def table(self, tokens: Tensor, length: int) -> Tensor:
        parts = self._dictionary.tokens[tokens], self._sample, self._dictionary.positions[:length]
        return _relative(*((part @ self.matrix).double() for part in parts))


def members_of(dictionary: Dictionary, span: Span) -> Members | None:
    """None unless a gap parts them from all other tokens."""
    residuals = PairResiduals(dictionary, span)
    rough, length = residuals.scan()
    short = rough.argsort(stable=True)[: len(span.values) + 64]
    table = residuals.table(short, length)
    least = table.amin(1).sort().values
    # The members' own residuals spread over decades, and those gaps say nothing.
    gaps = least[1:] / least[:-1].clamp(min=1e-3)
    surprise = torch.arange(1, len(least)) * residuals.freedom * gaps.log()
    parting = (gaps > _LEAST_GAP) & (surprise > _SURPRISE) & (least[:-1] < _MOST_RESIDUAL)
    if not parting.any():
        return None
    last = int(parting.nonzero()[-1])
    places = table < least[last + 1] / _LEAST_GAP
    is_member = places.any(1)
    return Members(short[is_member], places[is_member], is_exact=True)


def _relative(tokens: Tensor, sample: Tensor, positions: Tensor) -> Tensor:
    # The upper quartile, as half of a small vocabulary may be members.
    typical = torch.cdist(sample, -positions).quantile(0.75, dim=0)
    return torch.cdist(tokens, -positions).div_(typical.clamp(min=1e-30))
