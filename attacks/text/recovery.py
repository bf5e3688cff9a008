"""Find the tokens, then their order, then the targets, and check the result."""

from dataclasses import dataclass, field
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor

from harness.core.errors import InputError
from harness.modalities.text.examples import next_tokens
from harness.modalities.text.inputs import TextInput
from harness.observation import Observation

from ..attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..effort import Effort, Stop
from ..ignored import undeclared_stages, unused_attachments, unused_tensors
from ..steps import check_steps
from .dictionary import read_dictionary
from .members import Members, members_of
from .ordering import Ordering
from .pursuit import pursue
from .rows import embedded_tokens, head_name, predicted_tokens
from .spans import Gradients, Span, spans_at
from .structure import Site, Structure
from .targets import labels_of, last_tokens
from .texts import Text, padded, with_loose
from .verification import Check, check

_SITES_FOR_ORDER = 4
"""Those of the first block after its attention, and the input of the second."""
_PLACED = 0.9
"""Texts count as ordered if they hold this share of the tokens."""


def strongest(observation: Observation, budget: Budget, seed: int) -> Reconstruction:
    return TextRecovery().run(observation, budget, seed)


@ATTACKS.register("token-set")
class TokenSet(Attack):
    """Find which tokens occur in a client's texts, in no order.

    This is the first step of `text-recovery`, and its result has the same form.

    Args:
        work: The most that it may do without a time budget, in nominal seconds of one core. Those
            are counted from the sizes of tensors, so a run repeats exactly.
    """

    work: PositiveFloat = 20.0

    @torch.no_grad()
    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        recovery = _Recovery(observation, budget, self.work)
        recovery.find_tokens()
        return recovery.result("token-set")


@ATTACKS.register("text-recovery")
class TextRecovery(Attack):
    """Rebuild a client's texts and their labels. It is the default attack on text.

    It draws nothing at random. The result's `inputs` hold the texts in no particular order, padded
    with -1. Tokens whose place is unknown fill the last rows, and a row may be empty. Its `labels`
    are -1 where unknown, and for next-token prediction they are the following tokens. `mismatch` is
    the sine of the widest angle between a layer's update and the result's gradient, over the last
    block and a classifier's head, or 1 if nothing was replayed. The `details` hold:

    - `ordered`: whether the rows are texts. If not, read them as one set of tokens.
    - `verified`: whether the message is one gradient or one step of SGD, and `mismatch` is below
      0.001.
    - `tokens_exact`: whether the set stands clear of all other tokens, or explains a layer's
      update.
    - `token_routes`: what showed the tokens, of "span", "pursuit", "embedding rows" and "head
      rows".
    - `skipped` and `ignored`: why a stage gave nothing, and what the attack did not use.

    Args:
        work: The most that it may do without a time budget, in nominal seconds of one core. Those
            are counted from the sizes of tensors, so a run repeats exactly.

    Petrov et al., "DAGER", 2024.
    """

    work: PositiveFloat = 60.0

    @torch.no_grad()
    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        recovery = _Recovery(observation, budget, self.work)
        recovery.find_tokens()
        recovery.find_order()
        if recovery.is_ordered:
            recovery.find_targets()
        return recovery.result("text-recovery")


@dataclass
class _Found:
    members: Members = field(default_factory=lambda: Members(torch.zeros(0, dtype=torch.int64)))
    routes: list[str] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    is_legible: bool = False
    labels: Tensor | None = None
    check: Check = field(default_factory=Check)
    skipped: dict[str, str] = field(default_factory=dict)


class _Recovery:
    def __init__(self, observation: Observation, budget: Budget, work: float) -> None:
        _check(observation)
        self._observation, self._budget = observation, budget
        self._count = observation.inputs.known_count or 1
        self._effort = Effort(budget, work)
        self._structure, self._gradients = Structure(observation), Gradients(observation)
        self._found = _Found()
        self._is_ended = False

    @property
    def is_ordered(self) -> bool:
        found = self._found
        return found.is_legible and len(self._loose()) <= (1 - _PLACED) * len(found.members.tokens)

    def find_tokens(self) -> None:
        observation, structure, found = self._observation, self._structure, self._found
        embedded = embedded_tokens(observation, structure)
        routes = {"embedding rows": embedded}
        if embedded is not None:
            self._gradients.used.add(str(structure.table_name))
        # Only the first local site: any other takes the same tokens.
        site = next((site for site in structure.sites if site.is_local and site.layers), None)
        spans = [] if site is None else spans_at(site, self._gradients)
        dictionary = read_dictionary(structure, site) if site and spans else None
        if dictionary is not None:
            members = (members_of(dictionary, span) for span in spans)
            most = max(filter(None, members), key=lambda m: len(m.tokens), default=None)
            if most is not None and not dictionary.has_positions:
                # A padding token's row is often zero, and zero lies in every span.
                most = most.only(structure.table.weight[most.tokens].any(1))
            routes["span"] = most
        exact = {name: one for name, one in routes.items() if one and one.is_exact}
        if exact:
            # Rows miss no token, and the span tells where each may stand.
            name = max(reversed(exact), key=lambda name: len(exact[name].tokens))
            found.members, found.routes = exact[name], [name]
            return
        if dictionary is not None and spans[0].lift is None:
            routes["pursuit"] = pursue(dictionary, spans[0], self._stop)
        routes["head rows"] = predicted_tokens(observation, structure)
        if routes["head rows"] is not None:
            self._gradients.used.add(str(head_name(structure)))
        some = {name: one.tokens for name, one in routes.items() if one and len(one.tokens)}
        if some:
            tokens = torch.cat([*some.values()]).unique()
            is_solved = any(one.is_exact for one in routes.values() if one)
            found.members, found.routes = Members(tokens, is_exact=is_solved), [*some]
        else:
            found.skipped["tokens"] = _why_no_tokens(bool(spans), dictionary is not None)

    def find_order(self) -> None:
        structure, found = self._structure, self._found
        members = found.members
        if not len(members.tokens) or self._effort.spent():
            return
        if not structure.is_causal:
            found.texts = _by_position(members) if self._count == 1 else []
            found.is_legible = bool(found.texts)
            if not found.texts:
                found.skipped["order"] = "The model is an encoder, and its texts are not ordered."
            return
        spans: dict[Site, list[Span]] = {}
        later = [site for site in structure.sites[:-1] if not (site.is_local or site.is_pooled)]
        for depth, site in enumerate(later):
            if (spans and depth >= _SITES_FOR_ORDER) or self._stop(0.0):
                break
            if spans and site.probed.shape[-1] > 2 * later[0].probed.shape[-1]:
                continue
            if own := spans_at(site, self._gradients):
                spans[site] = own
        widest = max((len(span.values) for own in spans.values() for span in own), default=0)
        if widest <= len(members.tokens):
            found.skipped["order"] = (
                "No layer after attention has an update of higher rank than there are tokens, so "
                "their order cannot be read."
            )
            return
        ordering = Ordering(structure, spans, self._count, self._stop)
        found.texts = ordering.texts(members)
        found.is_legible = ordering.are_legible(found.texts) and not self._effort.spent()
        if not self.is_ordered:
            found.skipped["order"] = "It could not tell the order of the tokens."

    def find_targets(self) -> None:
        observation, structure, found = self._observation, self._structure, self._found
        texts, end = found.texts, self._end_token()
        tokens = padded(texts, len(texts))
        if not structure.predicts_tokens:
            if len(texts) == self._count or observation.labels is None:
                labels = labels_of(observation, structure, self._gradients, tokens, self._stop)
                self._try(texts, labels)
        elif structure.is_causal:
            if end is not None:
                self._try_ending(texts, [end] * len(texts))
            if not found.check.verified:
                last = last_tokens(structure, self._gradients, tokens, end, self._stop)
                if last is not None and set(last.tolist()) != {end}:
                    self._try_ending(texts, last.tolist())

    def _try_ending(self, texts: list[Text], last: list[int]) -> None:
        ended = [(*text, token) for text, token in zip(texts, last, strict=True)]
        self._try(ended, next_tokens(padded(ended, len(ended))))
        self._is_ended = True

    def _try(self, texts: list[Text], labels: Tensor | None) -> None:
        """Keep these unless an earlier guess fits the update better."""
        found, tokens = self._found, padded(texts, len(texts))
        if labels is None:
            found.skipped["labels"] = "It found no labels, so it did not replay the texts."
            return
        made = check(
            self._observation, self._structure, self._gradients, tokens, labels, self._stop
        )
        if made is None or made.mismatch <= found.check.mismatch:
            found.texts, found.labels, found.check = texts, labels, made or Check()
            if len(texts) < self._count:
                found.check = Check(found.check.mismatch)

    def result(self, method: str) -> Reconstruction:
        structure, found = self._structure, self._found
        is_ordered, end = self.is_ordered, self._end_token()
        room = self._count * (structure.longest - 1)
        while not is_ordered and found.texts and self._size() > room:
            found.texts.pop()  # A doubtful text must not crowd out tokens.
        texts, loose = found.texts, self._loose()
        if self._effort.spent() and not found.check.verified:
            found.skipped = {"time": "For lack of time, it stopped early. Raise seconds or work."}
        if is_ordered and (found.check.verified or not found.members.is_exact):
            loose = []
        if end is not None and not self._is_ended and len(found.members.tokens):
            texts = [(*text, end) for text in texts]
            loose += [] if texts or end in loose else [end]
        tokens = padded(with_loose(texts, loose, self._count, structure.longest), self._count)
        details: dict[str, Any] = {
            "ordered": is_ordered,
            "verified": found.check.verified,
            "token_routes": found.routes,
            "tokens_exact": found.members.is_exact,
            "texts_ordered": len(texts),
            "loose_tokens": len(loose),
            "skipped": found.skipped,
            "ignored": self._ignored(),
        }
        self._budget.report(1)
        return Reconstruction(
            tokens, self._labels(tokens), method, found.check.mismatch, None, details
        )

    def _labels(self, tokens: Tensor) -> Tensor:
        labels, granted = self._found.labels, self._observation.labels
        if self._structure.predicts_tokens:
            return next_tokens(tokens)
        if labels is None:
            return torch.full((self._count,), UNKNOWN_LABEL) if granted is None else granted.cpu()
        missing = labels.new_full((self._count - len(labels), *labels.shape[1:]), UNKNOWN_LABEL)
        return torch.cat([labels, missing])

    def _ignored(self) -> list[str]:
        observation, found = self._observation, self._found
        why = "the tokens and their order are read from the first layers"
        sentences = [
            *found.skipped.values(),
            *unused_tensors(observation, self._gradients.used, why),
            *unused_attachments(observation),
            *undeclared_stages(observation),
        ]
        is_placed = found.labels is not None and not self._structure.predicts_tokens
        if observation.labels is not None and not is_placed:
            sentences.append("It did not use the granted labels.")
        return sentences

    def _size(self) -> int:
        return sum(map(len, self._found.texts)) + len(self._loose())

    def _loose(self) -> list[int]:
        placed = {token for text in self._found.texts for token in text}
        return [token for token in self._found.members.tokens.tolist() if token not in placed]

    def _end_token(self) -> int | None:
        """Datasets end each text with it, for next-token prediction."""
        structure = self._structure
        if not (structure.predicts_tokens and structure.is_causal):
            return None
        ends = getattr(structure.config, "eos_token_id", None)
        end = ends[0] if isinstance(ends, list) else ends
        return end if end is not None and end < structure.vocabulary else None

    @property
    def _stop(self) -> Stop:
        return self._effort.spend


def _check(observation: Observation) -> None:
    if not isinstance(observation.inputs, TextInput):
        raise InputError(
            f"Text attacks need a TextInput, and this is a {type(observation.inputs).__name__}."
        )
    check_steps(observation)
    for name, tensor in observation.update.items():
        if not tensor.sum().isfinite():
            raise InputError(f"The update of {name!r} holds NaN or infinity.")


def _by_position(members: Members) -> list[Text]:
    """The one text, if learned positions show one token at each place."""
    if members.places is None:
        return []
    length = int(members.places.any(0).cumprod(0).sum())
    places = members.places[:, :length]
    if not length or (places.sum(0) > 1).any():
        return []
    return [tuple(members.tokens[places.long().argmax(0)].tolist())]


def _why_no_tokens(has_spans: bool, has_dictionary: bool) -> str:
    if not has_spans:
        return "The update moves neither the embeddings nor a layer that takes single tokens."
    if not has_dictionary:
        return "The first layer's input is no normalised sum of a token's and a position's vector."
    return "No token stands out in the first layer's update."
