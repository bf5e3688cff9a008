"""Score a candidate by its gradient's agreement with the update, once both are whitened.

A few directions hold most of every gradient, so a raw cosine hardly tells one example from another.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from harness.observation import Observation
from meta.internals import BatchNorm

from ..images.gradients import unshifted_update
from .layer_update import LayerUpdate, as_matrix
from .layers import Factors, Trace
from .moments import Moments
from .shown import Shown

_DAMPING, _LEAST_DAMPING, _MOST_DAMPING = 0.1, 0.001, 1.0

_MOST_ROWS = 2**14
_NUMBERS_OF_A_LAYER, _NUMBERS_OF_ALL_LAYERS, _NUMBERS_OF_A_BATCH = 2**25, 2**27, 2**23
_LARGEST_BATCH = 256
_BATCHES_FOR_STATISTICS, _BATCH_FOR_STATISTICS = 16, 32


class Layers:
    """The whitened layers of one update.

    Attributes:
        used: The names of the update's tensors that the scores rest on.
    """

    def __init__(self, observation: Observation, model: nn.Module) -> None:
        self._update = unshifted_update(observation)
        self._weights = dict(model.named_parameters()) if has_decay(observation) else None
        self._layers: dict[str, LayerUpdate] = {}
        self.used: set[str] = set()

    def add(
        self, name: str, example: Factors, inputs: Moments, errors: Moments | None = None
    ) -> None:
        names = [name] if example.bias is None else [name, example.bias]

        def matrix(tensors: Mapping[str, Tensor]) -> Tensor:
            turned = {name: tensors[name].T} if example.is_transposed else {}
            return as_matrix({**tensors, **turned}, names, len(example.inputs))

        start = None if self._weights is None else matrix(self._weights)
        self._layers[name] = LayerUpdate(matrix(self._update), inputs, start, errors)
        self.used.update(names)

    def scores(self, count: int, each: Iterable[tuple[slice | Tensor, str, Factors]]) -> Tensor:
        """From the factors of `count` candidates. For a non-member, about a standard normal."""
        scores = torch.zeros(count, dtype=torch.float64)
        # What a layer can tell grows with the root of its size.
        sizes = {name: layer.size for name, layer in self._layers.items()}
        for places, name, factors in each:
            if sizes.get(name):
                weight = math.sqrt(sizes[name] / sum(sizes.values()))
                scores[places] += weight * self._layers[name].scores(factors).cpu()
        return scores


class WhitenedUpdate:
    """`model` is a copy of the client's without randomness, and is changed."""

    def __init__(self, observation: Observation, model: nn.Module, public: Shown) -> None:
        generator = torch.Generator().manual_seed(0)
        public = public.shuffled(generator)
        _fix_statistics(model, public)
        self._model, self._loss_fn = model, observation.loss_fn
        probe = Trace(model, public.batch(slice(1)))
        self._batch = min(_LARGEST_BATCH, _NUMBERS_OF_A_BATCH // max(probe.numbers(), 1))
        self._batch = max(1, self._batch * probe.keeps_examples_apart())
        examples = dict(probe.factors(self._loss_fn))
        rows = self._public_rows(examples, public, generator)

        self.layers = Layers(observation, model)
        for name, example in examples.items():
            self.layers.add(name, example, public_moments(torch.cat(rows.pop(name), 1)))

    def scores(self, candidates: Shown) -> Tensor:
        each = (
            (cut, name, factors)
            for cut, trace in self._traces(candidates)
            for name, factors in trace.factors(self._loss_fn)
        )
        return self.layers.scores(len(candidates), each)

    def _traces(self, examples: Shown) -> Iterator[tuple[slice, Trace]]:
        start = 0
        while start < len(examples):
            cut = slice(start, min(start + self._batch, len(examples)))
            trace = Trace(self._model, examples.batch(cut))
            if self._batch > 1 and not trace.keeps_examples_apart():
                self._batch = 1
                continue
            yield cut, trace
            start = cut.stop

    def _public_rows(
        self, example: dict[str, Factors], public: Shown, generator: torch.Generator
    ) -> dict[str, list[Tensor]]:
        """A sample of each layer's inputs, from as many examples as its memory allows."""
        numbers = min(_NUMBERS_OF_A_LAYER, _NUMBERS_OF_ALL_LAYERS // max(len(example), 1))
        room = {
            name: min(_MOST_ROWS, 1 + numbers // factors.inputs[:, 0, 0].numel())
            for name, factors in example.items()
        }
        each = {name: math.ceil(count / len(public)) for name, count in room.items()}
        rows: dict[str, list[Tensor]] = {name: [] for name in example}
        for _, trace in self._traces(public):
            for name, factors in trace.factors(self._loss_fn):
                if room.get(name):
                    count, positions = factors.inputs.shape[1:3]
                    drawn = torch.rand(count, positions, generator=generator).argsort(1)
                    sample = factors.inputs[:, torch.arange(count)[:, None], drawn[:, : each[name]]]
                    rows[name].append(sample.flatten(1, 2)[:, : room[name]])
                    room[name] -= rows[name][-1].shape[1]
            if not any(room.values()):
                break
        return rows


def public_moments(sample: Tensor) -> Moments:
    """The fewer rows there are for each column, the less their moments can be trusted."""
    damping = _DAMPING * sample.shape[2] / sample.shape[1]
    return Moments(sample, min(max(damping, _LEAST_DAMPING), _MOST_DAMPING))


def has_decay(observation: Observation) -> bool:
    return observation.training is not None and observation.training.optimizer.weight_decay > 0


@torch.no_grad()
def _fix_statistics(model: nn.Module, public: Shown) -> None:
    """Public statistics stand for those of the client's batches, so that examples stay apart."""
    norms = [
        module
        for module in model.modules()
        if isinstance(module, BatchNorm) and (module.training or module.running_mean is None)
    ]
    like = next(model.parameters())
    for norm in norms:
        norm.track_running_stats, norm.momentum, norm.training = True, None, True
        norm.running_mean, norm.running_var = like.new_zeros(2, norm.num_features)
        norm.num_batches_tracked = torch.tensor(0, device=like.device)
    batches = max(1, len(public) // _BATCH_FOR_STATISTICS) if norms else 0
    for at in range(min(batches, _BATCHES_FOR_STATISTICS)):
        model(public.batch(slice(at * _BATCH_FOR_STATISTICS, (at + 1) * _BATCH_FOR_STATISTICS))[0])
    for norm in norms:
        norm.eval()
