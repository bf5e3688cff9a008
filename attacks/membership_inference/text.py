"""Texts as candidates. A text's gradient at a dense layer is a sum over its tokens.

A text has many tokens, so a few hundred public ones give the second moments of a layer's errors as
well as of its inputs. The update of a LoRA factor has too low a rank to give those itself.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.modalities.text.examples import TextExamples
from harness.modalities.text.inputs import PADDING, TextInput
from harness.observation import Observation
from meta.params import Batch, LossFunction

from .kind import Answer, Kind, kind_of
from .layers import Factors, Trace
from .moments import Moments
from .shown import Shown, as_tensor
from .whitening import Layers, public_moments

_PUBLIC_TOKENS, _TOKENS_OF_A_BATCH = 4096, 256
_MOST_WIDTH = 2**15
"""The inputs and units of all the layers that are read. With the tokens, it bounds the memory."""


class Texts(Kind):
    """Token numbers, padded on the right with -1."""

    def shown(self, pair: Any, what: str) -> Shown:
        shown = super().shown(pair, what)
        try:
            TextExamples(shown.inputs, shown.targets)
        except InputError as error:
            raise InputError(f"{what}: {error}") from None
        return shown

    def checked(self, inputs: Any, what: str) -> Tensor:
        tokens = as_tensor(inputs, what)
        if tokens.dim() != 2 or tokens.is_floating_point():
            raise InputError(f"{what} must be token numbers of the shape (count, longest).")
        return tokens.long()

    def answer(self, candidates: Shown, public: Shown, with_links: bool) -> Answer:
        reader = TokenReader(self.model(), self.observation.loss_fn, public)
        return reader.answer(self.observation, candidates)


class TokenReader:
    """What public texts say of a model's layers. It serves any update of those weights.

    `model` is a copy without randomness. The layers that there is no room for are frozen in it.
    """

    def __init__(self, model: nn.Module, loss_fn: LossFunction, public: Shown) -> None:
        self._model, self._loss_fn = model, loss_fn
        public = public.shuffled(torch.Generator().manual_seed(0))
        probe = Trace(model, _unpadded(public, public.order[:1]))
        self._layers = _that_fit(dict(probe.factors(loss_fn, each_position=True)))
        read = {*self._layers, *(example.bias for example in self._layers.values())}
        for name, weight in model.named_parameters():
            weight.requires_grad_(name in read)

        lengths = _lengths(public)
        enough = replace(public, order=public.order[lengths.cumsum(0) - lengths < _PUBLIC_TOKENS])
        rows: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for _, name, factors in self._each(enough):
            rows[name].append((factors.inputs.flatten(1, 2), factors.errors.flatten(1, 2)))
        self._moments: dict[str, list[Moments]] = {}
        for name in list(rows):
            sides = zip(*rows.pop(name), strict=True)
            self._moments[name] = [public_moments(torch.cat(side, 1)) for side in sides]

    def answer(self, observation: Observation, candidates: Shown) -> Answer:
        layers = Layers(observation, self._model)
        for name, moments in self._moments.items():
            layers.add(name, self._layers[name], *moments)
        scores = layers.scores(len(candidates), self._each(candidates))
        return Answer(scores, frozenset(layers.used))

    def _each(self, texts: Shown) -> Iterator[tuple[Tensor, str, Factors]]:
        """In batches of one length, so that no padding enters."""
        lengths = _lengths(texts)
        for length in lengths.unique().tolist():
            alike = (lengths == length).nonzero()[:, 0]
            waiting = list(alike.split(max(_TOKENS_OF_A_BATCH // length, 1)))
            while waiting:
                places = waiting.pop()
                trace = Trace(self._model, _unpadded(texts, texts.order[places]))
                if len(places) > 1 and not trace.keeps_examples_apart():
                    waiting += places.split(1)
                    continue
                for name, factors in trace.factors(self._loss_fn, each_position=True):
                    if name in self._layers:
                        yield places, name, factors


def _lengths(texts: Shown) -> Tensor:
    return (texts.inputs != PADDING).sum(1).cpu()[texts.order]


def _unpadded(texts: Shown, rows: Tensor) -> Batch:
    tokens, targets = TextExamples(texts.inputs[rows], texts.targets[rows]).batch()
    batch = texts.feed(tokens), targets.to(texts.device)
    return texts.stage(*batch) if texts.stage else batch


def _that_fit(layers: dict[str, Factors]) -> dict[str, Factors]:
    """All, or else a sample from every depth. A head as wide as a real vocabulary never fits."""
    names, room, chosen = list(layers), _MOST_WIDTH, {}
    for at in torch.randperm(len(names), generator=torch.Generator().manual_seed(0)):
        example = layers[names[at]]
        if (width := example.inputs.shape[-1] + example.errors.shape[-1]) <= room:
            chosen[names[at]], room = example, room - width
    return chosen


kind_of.register(TextInput, lambda _: Texts)
