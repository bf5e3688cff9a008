"""Put tokens in order, by growing texts from the left (after DAGER, Petrov et al., 2024).

In a causal model, what a layer after attention takes at a token depends on the text so far. So
each known prefix is tried with each token that may come next, and a pair is kept if its inputs lie
in the spans of the first few such layers. The output of the first attention is cheap to compute for
all the pairs, and makes a shortlist.
"""

import math
from collections.abc import Sequence
from statistics import median

import torch
from torch import Tensor

from ..effort import Stop
from .members import Members
from .prefixes import prefixes_for
from .spans import Span, sketched
from .structure import Site, Structure
from .texts import Text

_DECOYS = 8
_SURE = math.log(3e-3)
"""A pair that scores below this is no near miss."""
_NEAR = math.log(1.3)
_AS_WELL = 0.8
_LEGIBLE = -1.5
"""Texts that score worse are mostly wrong."""
_PATIENCE = 12
"""Past this length, texts grow only while one of them is legible."""
_MOST_REPEATS = 6
_HOPELESS = math.log(0.9)
_FLOPS = 4e10
"""Of one core, for nominal seconds."""


class Ordering:
    """A pair's score is the mean logarithm of its residuals, beside those of wrong tokens."""

    def __init__(
        self, structure: Structure, spans: dict[Site, list[Span]], count: int, stop: Stop
    ) -> None:
        self._structure, self._count, self._stop = structure, count, stop
        self._matrices = [[span.residual for span in own] for own in spans.values()]
        self._sketch = sketched(self._matrices[0][0], 32)
        self._prefixes = prefixes_for(structure, list(spans))
        self._seconds_a_token = _weights_before(structure, list(spans)[-1]) * 2 / _FLOPS
        (twice,) = structure.inputs_for([next(iter(spans)).entry], structure.probe[:1, [0, 0]])[0]
        self._hides_repeats = bool((twice[0] - twice[1]).norm() < 1e-4 * twice[0].norm())
        self._nodes: dict[Text, float] = {}
        self._totals: dict[Text, float] = {(): 0.0}

    def texts(self, members: Members) -> list[Text]:
        """At most `count`, the surest first."""
        prefixes = self._prefixes
        live: list[Text] = [()]
        decoys = _decoys(members, self._structure.vocabulary)
        while live and prefixes.length < self._structure.longest:
            tokens = members.at(prefixes.length)
            is_lost = prefixes.length >= _PATIENCE and min(map(self._level, live)) >= _LEGIBLE
            if is_lost or not len(tokens):
                break
            parents, tokens = self._shortlist(tokens)
            scores = self._scores(parents, tokens, decoys)
            if scores is None:
                break
            grown = [(*live[p], t) for p, t in zip(parents.tolist(), tokens.tolist(), strict=True)]
            kept = self._chosen(grown, scores)
            if live := [grown[pair] for pair in kept]:
                prefixes.extend(parents[kept], tokens[kept])
        return self._leaves()

    def are_legible(self, texts: list[Text]) -> bool:
        return bool(texts) and median(map(self._level, texts)) < _LEGIBLE

    def _shortlist(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        live = len(self._prefixes.tokens)
        pairs, most = torch.arange(live * len(tokens)), max(self._count, 2 * live) + 24
        if (
            len(pairs) > most
            and (rough := self._prefixes.attended(tokens, self._sketch)) is not None
        ):
            pairs = rough.flatten().topk(most, largest=False).indices
            self._stop(len(tokens) * self._seconds_a_token / 4 + 5e-6 * rough.numel())
        return pairs // len(tokens), tokens[pairs % len(tokens)]

    def _scores(self, parents: Tensor, tokens: Tensor, decoys: Tensor) -> Tensor | None:
        """None if time ran out."""
        prefixes, parts = self._prefixes, []
        parents = torch.cat([torch.arange(len(decoys)) % len(prefixes.tokens), parents])
        tokens = torch.cat([decoys, tokens])
        for some in torch.arange(len(tokens)).split(min(prefixes.pairs_at_once, 512)):
            if self._stop((len(some) * prefixes.cost + 16) * self._seconds_a_token):
                return None
            taken = prefixes.inputs(parents[some], tokens[some])
            parts.append([_residuals(*pair) for pair in zip(taken, self._matrices, strict=True)])
        scores = []
        for site in map(torch.cat, zip(*parts, strict=True)):
            wrong, tried = site[: len(decoys)], site[len(decoys) :]
            # The least of a site's spans, as one layer alone may take no error at some tokens.
            scores.append((tried - wrong.nanmedian(0).values).amin(1))
        return torch.stack(scores).mean(0).nan_to_num(0.0)

    def _chosen(self, texts: list[Text], scores: Tensor) -> list[int]:
        kept: list[int] = []
        repeats: list[int] = []
        claimed: dict[int, float] = {}
        for pair in scores.argsort(stable=True).tolist():
            text, score = texts[pair], float(scores[pair])
            if score >= _HOPELESS:
                break
            if self._is_repeat(text):
                repeats += [pair] if len(text) <= _MOST_REPEATS else []
                continue
            # Texts differ in how well they fit: those of a client's later steps fit worse.
            level, first = self._level(text[:-1]), claimed.get(text[-1], score)
            # A second prefix must fit a token as well as the first, or as it fitted its own.
            if score >= level / 2 or score > max(first + _NEAR, _AS_WELL * level, _SURE):
                continue
            claimed[text[-1]] = first
            kept += [pair] if len(kept) < self._count else []
        for pair in kept + repeats:
            self._nodes[texts[pair]] = float(scores[pair])
            self._totals[texts[pair]] = self._totals[texts[pair][:-1]] + float(scores[pair])
        return kept + repeats

    def _is_repeat(self, text: Text) -> bool:
        """Under rotary positions, "a a" has the inputs of "a". Only what follows can show it."""
        return self._hides_repeats and len(text) > 1 and len(set(text)) == 1

    def _level(self, text: Text) -> float:
        return self._totals[text] / max(len(text), 1)

    def _leaves(self) -> list[Text]:
        """The texts that no other continues, after cutting the worst ends until few are left."""
        nodes = dict(self._nodes)
        while True:
            leaves = nodes.keys() - {text[:-1] for text in nodes}
            unproven = [text for text in leaves if self._is_repeat(text)]
            if not unproven and len(leaves) <= self._count:
                return sorted(leaves, key=lambda text: (self._level(text), text))
            del nodes[max(unproven or leaves, key=lambda text: (nodes[text], text))]


def _decoys(members: Members, vocabulary: int) -> Tensor:
    """Tokens that the texts do not hold, if there are any."""
    absent = torch.ones(vocabulary, dtype=torch.bool).index_fill(0, members.tokens, False)
    pool = absent.nonzero()[:, 0] if absent.any() else members.tokens
    return pool[(torch.arange(_DECOYS) + 1) * len(pool) // (4 * _DECOYS)]


def _residuals(taken: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    lengths = torch.stack([(taken @ matrix).norm(dim=1) for matrix in matrices], 1)
    return (lengths / taken.norm(dim=1, keepdim=True)).clamp(min=1e-12).log()


def _weights_before(structure: Structure, site: Site) -> int:
    total = 0
    for call in structure.calls:
        if call.module is site.entry:
            break
        if call.input.is_floating_point():
            total += sum(weight.numel() for weight in call.module.parameters())
    return total
