"""What a model's first dense layer took, from whichever layer separates the batch best."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from harness.core.errors import InputError
from harness.observation import Observation

from ..attack import Budget
from ..distortion import distortion_of
from ..steps import is_linear, step_count
from .certificate import Certificate, certify
from .dense import DenseLayer, dense_layers
from .domain import domain_of
from .low_rank import LowRank
from .separation import Split, splits

MAX_EXAMPLES = 128
_MOST_RESIDUAL = 0.1
_CHEAP_RANK = 2
"""Up to it a search may use all its rounds without progress. At twice the rank, half of them."""
_FEWEST_IDLE_ROUNDS = 3
_GRACE = 1.0
"""Seconds. A round that is cut short gives nothing."""


@dataclass(frozen=True, eq=False)
class Reading:
    """A split at `layer`, the first dense one.

    Attributes:
        layer: Whose features and errors the split holds.
        split: Of the layer's gradient.
        certificate: Its checks.
        chain: The layers from that one to the one that was separated.
        is_in_order: Whether the rows are in the order of the client's several steps.
        rounds: Of search, at all layers.
        interrupted: Whether Ctrl-C ended it.
    """

    layer: DenseLayer
    split: Split
    certificate: Certificate
    chain: list[DenseLayer]
    is_in_order: bool = False
    rounds: int = 0
    interrupted: bool = False


def read_layers(observation: Observation, budget: Budget, rounds: int) -> Reading:
    """Tries each layer in turn, until one is separated. Raises `InputError` if none applies."""
    domain = domain_of(observation.inputs)
    if domain.count > MAX_EXAMPLES:
        raise InputError(f"The closed form separates up to {MAX_EXAMPLES} {domain.inputs.noun}s.")
    chain: list[DenseLayer] = []
    best: Reading | None = None
    reasons, spent, steps = [], 0, step_count(observation)
    for layer in _past_a_mask(dense_layers(observation, domain)):
        if chain and len(chain[-1].weights) <= domain.count:
            break  # So few units cannot tell that many examples' features apart.
        chain = [*chain, layer]
        try:
            factors = _factors(observation, layer)
        except InputError as reason:
            reasons.append(reason)
            continue
        found = _carried_back(_search(observation, chain, factors, budget, rounds), steps)
        spent += found.rounds
        has_legible = best is not None and best.certificate.is_legible
        is_better = found.certificate.is_complete if has_legible else found.certificate.is_legible
        if is_better or (best is None and (len(chain) == 1 or found.interrupted)):
            best = found
        # Over several steps, no later layer gives exact features.
        is_settled = found.certificate.is_complete or (steps > 1 and found.certificate.is_legible)
        if is_settled or found.interrupted or is_late(budget):
            break
    if best is None:
        raise reasons[0]
    return _in_training_order(
        observation, replace(best, rounds=spent, interrupted=found.interrupted)
    )


def _past_a_mask(layers: Iterator[DenseLayer]) -> Iterable[DenseLayer]:
    """Without the first, if it lacks columns and the next hidden layer can take its place."""
    first = next(layers)
    if not first.may_lack_columns:
        return itertools.chain([first], layers)
    later = list(layers)
    can_replace = len(later) > 1 and later[0].is_wide and not later[0].may_lack_columns
    return later if can_replace else [first, *later]


def _factors(observation: Observation, layer: DenseLayer) -> LowRank:
    """The gradient's factors, or an `InputError` that says why they cannot give the examples."""
    if not is_linear(observation):
        raise InputError("The closed form needs a gradient or SGD: this optimizer hides the rank.")
    count, most = layer.domain.count, min(layer.weights.shape) - 1
    if count > most:
        nouns = f"{observation.inputs.noun}s"
        raise InputError(f"The closed form separates up to {most} {nouns} through this layer.")
    if count > 1 and layer.gates is None and not layer.has_zeros:
        raise InputError("The closed form for a batch needs a ReLU beside a linear layer.")
    lost = InputError("The closed form needs the update's low rank, and this one has lost it.")
    if not (layer.gradient.isfinite().all() and layer.gradient.any()):
        raise lost
    factors = LowRank.of(layer.gradient, count)
    # Noise spreads over all directions, so the examples' few can stand out from much of it.
    stands_out = bool(distortion_of(observation).noise) and 2 * factors.rank > count
    is_low = factors.residual <= _MOST_RESIDUAL or stands_out
    if not (is_low or (count == 1 and layer.takes_examples)) or not any(_sides(layer, factors)):
        raise lost
    return factors


def _sides(layer: DenseLayer, factors: LowRank) -> tuple[bool, bool]:
    """Whether the errors, and whether the features, have zeros enough to search for."""
    errors, features = (len(f.live) > factors.rank for f in (factors.errors, factors.features))
    if factors.rank == 1:
        return errors, False
    return errors and layer.gates is not None, features and layer.has_zeros


def _search(
    observation: Observation, chain: list[DenseLayer], factors: LowRank, budget: Budget, most: int
) -> Reading:
    layer = chain[-1]

    def judged(split: Split) -> Reading:
        return Reading(chain[0], split, certify(observation, layer, factors, split), chain)

    best = judged(Split.of(factors, torch.eye(factors.rank).double()))
    if factors.rank == 1:
        return best
    by_errors, by_features = _sides(layer, factors)
    gates = layer.gates_in_time if by_errors else None
    guesses = splits(factors, gates, by_features, lambda: is_late(budget, _GRACE))
    patience = max(_FEWEST_IDLE_ROUNDS, most * _CHEAP_RANK // factors.rank // len(chain) ** 2)
    rounds = last_progress = 0
    try:
        for split in itertools.islice(guesses, most):
            rounds, found = rounds + 1, judged(split)
            if found.certificate.beats(best.certificate, margin=0.1):
                last_progress = rounds
            best = found if found.certificate.beats(best.certificate) else best
            spent = budget.elapsed() / budget.seconds if budget.seconds else 0
            budget.report(max(spent, rounds / most))
            if best.certificate.is_complete or spent >= 1 or rounds - last_progress >= patience:
                break
    except KeyboardInterrupt:
        return replace(best, rounds=rounds, interrupted=True)
    return replace(best, rounds=rounds)


def is_late(budget: Budget, grace: float = 0.0) -> bool:
    return budget.seconds is not None and budget.elapsed() >= budget.seconds + grace


def _carried_back(found: Reading, steps: int) -> Reading:
    """A layer's features say which units before it were open, and so what errors reached them.

    With those errors known, the earlier layer's features are a matter of least squares.
    """
    split, certificate = found.split, found.certificate
    # Over several steps the errors went back through other weights than the first.
    is_exact = bool(certificate.certified.all()) and steps == 1
    for later, layer in itertools.pairwise(reversed(found.chain)):
        is_open = ((split.features > 0) & ~split.absent)[:, :-1]
        errors = split.errors @ later.weights[:, :-1] * is_open * layer.slopes
        lengths = errors.norm(dim=1, keepdim=True).clamp(min=1e-100)
        features = torch.linalg.pinv((errors / lengths).T) @ layer.gradient / lengths
        missed = (errors.T @ features - layer.gradient).norm() / layer.gradient.norm()
        scale = features[:, -1:].where(features[:, -1:].abs() > 1e-100, 1e-100)
        # Dropout scales the errors, but all alike.
        is_exact &= bool(missed < 1e-3 and (scale / scale.median() - 1).abs().max() < 1e-3)
        features = features / scale
        absent = features.abs() < 1e-3 * features.abs().amax(1, keepdim=True)
        split = Split(features, scale * errors, absent, ~is_open, split.blur)
        certified = torch.full((len(split),), is_exact)
        # The later layer may fit its ReLUs with rows that are no example's.
        misfit = max(certificate.misfit, float(missed))
        certificate = replace(certificate, certified=certified, is_complete=is_exact, misfit=misfit)
    return replace(found, split=split, certificate=certificate)


def _in_training_order(observation: Observation, found: Reading) -> Reading:
    """Each step's examples are those whose zeros fit the weights that the steps before it left.

    Where that order is not found, the certified ones come first.
    """
    training, steps = observation.training, step_count(observation)
    layer, split, certified = found.layer, found.split, found.certificate.certified
    order = (~certified).byte().argsort(stable=True).tolist()
    can_order = found.certificate.is_legible and not observation.clients
    if training and steps > training.epochs and can_order and layer.gates is not None:
        found = replace(found, is_in_order=True)
        rate = training.optimizer.learning_rate * steps / training.epochs
        outputs, overlap = split.features @ layer.gates.T, split.features @ split.features.T
        order = []
        while len(order) < len(outputs):
            now = outputs - rate * layer.slopes * (overlap[:, order] @ split.errors[order])
            misfit = ((now > 0) == split.silent).sum(1).double()
            misfit[order] = math.inf
            size = min(training.batch_size or 1, len(now) - len(order))
            order += misfit.argsort()[:size].tolist()
    rows = torch.tensor(order)
    certificate = replace(found.certificate, certified=certified[rows])
    return replace(found, split=split[rows], certificate=certificate)
