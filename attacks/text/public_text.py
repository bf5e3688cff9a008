"""What public sentences tell an attacker who has no update."""

import math
from collections import Counter

import numpy as np

Sentence = tuple[int, ...]

_RARE = 0.25
"""A token is rare if at most this share of public batches hold it."""


class PublicText:
    """Every count is raised by one, since a larger body of public text would hold more tokens."""

    def __init__(self, sentences: list[Sentence]) -> None:
        self._sentences, self._distinct = sentences, set(sentences)
        self._holders = Counter(token for own in sentences for token in sorted(set(own)))
        self._uses = Counter(token for own in sentences for token in own)

    def batch(self, count: int, rng: np.random.Generator) -> list[Sentence]:
        rows = rng.choice(len(self._sentences), count, replace=count > len(self._sentences))
        return [self._sentences[at] for at in rows]

    def rare_among(self, tokens: set[int], count: int) -> dict[int, float]:
        """Each rare one, with the chance that a batch of `count` sentences holds it."""
        shares = ((t, (self._holders[t] + 1) / (len(self._sentences) + 1)) for t in sorted(tokens))
        chances = ((token, 1 - (1 - share) ** count) for token, share in shares)
        return {token: chance for token, chance in chances if chance <= _RARE}

    def best_f1(self, held: set[int]) -> float:
        """Of naming the commonest tokens, for the number of them that turns out best."""
        hits = np.cumsum([token in held for token, _ in self._holders.most_common()])
        return float(np.max(2 * hits / (np.arange(len(hits)) + 1 + len(held))))

    def bits(self, sentence: Sentence) -> float:
        """Its information under the tokens' frequencies, or none if it is public itself."""
        if sentence in self._distinct:
            return 0.0
        total = self._uses.total() + len(self._uses)
        return sum(math.log2(total / (self._uses[token] + 1)) for token in sentence)
