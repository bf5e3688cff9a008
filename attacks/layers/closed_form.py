"""Solve for the examples from the update of a first linear layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import PositiveInt
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.observation import Observation

from ..attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..ignored import left_for_time, unmodelled_channel, unused_attachments, unused_tensors
from ..images.errors import heads_of, joined
from ..images.targets import is_cross_entropy
from ..replay import Replay
from ..steps import is_linear, replayable, step_count
from .domain import domain_of
from .first_layer import FirstLayer
from .sparse_basis import LowRank, SparseSearch
from .task_targets import targets_for

MAX_EXAMPLES = 64
_STARTS = 96
_REPLAYED = 1e-8
_DRIFT = 0.02
_MOST_OUTPUTS = 1000
"""Solving for targets takes a backward pass for each output."""


@dataclass(frozen=True, eq=False)
class _Split:
    """The layer's gradient as `errors^T features`, with a row of each for every example.

    Attributes:
        features: What the layer took, and a last column of ones.
        errors: The loss's gradient at the layer's output.
        silent: Where that is zero.
    """

    features: Tensor
    errors: Tensor
    silent: Tensor


@ATTACKS.register("spear")
@ATTACKS.register("closed-form")
class ClosedForm(Attack):
    """The exact inputs of a first linear layer with a bias. For a batch, a ReLU must follow it.

    The layer's gradient is `errors^T [inputs, 1]`, so its rank is the number of examples. Each
    example's errors are zero wherever its ReLUs were closed, which singles them out in the column
    space. `details["verified"]` says whether the result passed the attacker's own checks.

    Args:
        rounds: The most rounds of search.

    Phong et al., "Privacy-Preserving Deep Learning via Additively Homomorphic Encryption", 2018.
    Dimitrov et al., "SPEAR: Exact Gradient Inversion of Batches in Federated Learning", 2024.
    """

    rounds: PositiveInt = 40

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        device = next(observation.model.parameters()).device
        with borrowed_torch_generator(derive_seed(seed, "attack"), device):
            return self._solve(observation, budget)

    def _solve(self, observation: Observation, budget: Budget) -> Reconstruction:
        domain, nouns = domain_of(observation.inputs), f"{observation.inputs.noun}s"
        if domain.count > MAX_EXAMPLES:
            raise InputError(f"The closed form separates up to {MAX_EXAMPLES} {nouns}.")
        layer, replayed = FirstLayer(observation, domain), replayable(observation, budget.seconds)
        factors = _factors(observation, layer)
        search = SparseSearch(factors)
        split = _split(factors, search.completed(search.basis), len(layer.gradient))
        verified = factors.rank == 1 and _is_verified(layer, factors, split)
        rounds, interrupted = 0, False
        try:
            while factors.rank > 1 and not verified and rounds < self.rounds:
                other = _split(factors, search.completed(search.other_basis), len(layer.gradient))
                guesses = (layer.values(one.features[:, :-1]) for one in (split, other))
                closed = [layer.closed_units(domain.projected(guess)) for guess in guesses]
                search.extend(_STARTS, torch.cat(closed)[:, factors.rows])
                split = _split(factors, search.completed(search.basis), len(layer.gradient))
                split = _in_training_order(observation, layer, split)
                verified = _is_verified(layer, factors, split)
                if not verified and step_count(observation) > 1:
                    # Later steps close other ReLUs, so the check is a replay of them all.
                    verified = _solution(observation, layer, split, replayed).mismatch < _REPLAYED
                rounds += 1
                spent = budget.elapsed() / budget.seconds if budget.seconds else 0
                budget.report(max(spent, rounds / self.rounds))
                if spent * (rounds + 1) / rounds >= 1:  # The next round would end too late.
                    break
        except KeyboardInterrupt:
            interrupted = True
        found = _solution(observation, layer, split, replayed)
        if any(defence.overrides("defend_batch") for defence in observation.channel.defences):
            # The layer took the defended batch, which only a replay can tell from the client's.
            verified &= found.mismatch < _REPLAYED
        details = {"verified": verified, "rank": factors.rank, "rounds": rounds}
        ignored = [
            *unused_tensors(observation, layer.names, "the closed form solves one layer"),
            *unused_attachments(observation),
            *unmodelled_channel(observation, is_imitated=False),
            *left_for_time(observation, replayed),
        ]
        if factors.rank < domain.count:
            ignored.append(
                f"Only {factors.rank} of the {domain.count} {nouns} stand out in that layer's "
                "update. The others are repeats of those."
            )
        return replace(found, details=details | {"interrupted": interrupted, "ignored": ignored})


def _solution(
    observation: Observation,
    layer: FirstLayer,
    split: _Split,
    replayed: Observation,
) -> Reconstruction:
    domain = layer.domain
    # The rank is short where an example came twice, or left no gradient.
    rows = torch.arange(domain.count) % len(split.features)
    like = next(observation.model.parameters())
    values = domain.projected(layer.values(split.features[rows, :-1])).to(like)
    labels = _labels(observation, layer, values, split.errors[rows])
    if labels is None:
        unknown = torch.full((domain.count,), UNKNOWN_LABEL)
        return Reconstruction(values.cpu(), unknown, "closed-form", 1.0)
    mismatch = mismatch_of(replayed, values, labels)
    return Reconstruction(values.cpu(), labels.cpu(), "closed-form", mismatch)


@torch.no_grad()
def mismatch_of(observation: Observation, values: Tensor, labels: Tensor) -> float:
    """One less the cosine between the observed update and the one that this guess would send."""
    like = next(observation.model.parameters())
    examples = domain_of(observation.inputs).examples(values.to(like), labels.to(like.device))
    replayed = Replay(observation)(examples)
    guess, seen = (
        torch.cat([update[name].flatten() for name in observation.update]).double()
        for update in (replayed, observation.update)
    )
    distance = float((guess / guess.norm() - seen / seen.norm()).square().sum() / 2)
    return distance if math.isfinite(distance) else 1.0


def _factors(observation: Observation, layer: FirstLayer) -> LowRank:
    """The gradient's factors, or an `InputError` that says why they cannot give the examples."""
    if not is_linear(observation):
        raise InputError("The closed form needs a gradient or SGD: this optimizer hides the rank.")
    domain, nouns = layer.domain, f"{observation.inputs.noun}s"
    most = min(layer.gradient.shape) - 1
    if domain.count > most:
        raise InputError(f"The closed form separates up to {most} {nouns} through this layer.")
    if domain.count > 1 and not _has_closed_units(layer):
        raise InputError("The closed form for a batch needs a ReLU after the first linear layer.")
    factors = LowRank.of(layer.gradient, domain.count)
    if len(factors.rows) <= factors.rank or (domain.count > 1 and factors.residual > 0.1):
        raise InputError("The closed form needs the update's low rank, and this one has lost it.")
    return factors


def _has_closed_units(layer: FirstLayer) -> bool:
    probes = torch.rand(4, *layer.domain.inputs.example_shape)
    return bool(layer.closed_units(probes).sum(1).min() >= 2)


def _split(factors: LowRank, basis: Tensor, width: int) -> _Split:
    unscaled = torch.linalg.solve(basis.T, factors.right)
    # The bias's input is 1, which gives each example its scale.
    scale = unscaled[:, -1:]
    scale = scale.where(scale.abs() > 1e-100, 1e-100)
    errors = basis.new_zeros(len(basis), width)
    errors[:, factors.rows] = scale * (basis @ factors.left.T)
    silent = torch.ones_like(errors, dtype=torch.bool)
    silent[:, factors.rows] = factors.zeros(basis)
    return _Split(unscaled / scale, errors, silent)


def _is_verified(layer: FirstLayer, factors: LowRank, split: _Split) -> bool:
    """Whether the examples pass a check that a wrong split would fail."""
    domain, values = layer.domain, layer.values(split.features[:, :-1])
    if factors.residual > 0.01 or not domain.is_possible(values):
        return False
    # An example with a small error can take up a trace of another, which projecting would hide.
    trace = (values - domain.projected(values)).abs().max()
    if domain.is_unmixed(values) and trace <= 1e-4 + 100 * factors.residual:
        return True
    if factors.rank < domain.count and factors.residual > 1e-4:
        return False
    # No error may pass through a ReLU that the example itself closes.
    closed = layer.closed_units(values)
    return bool(((closed & ~split.silent).sum(1) <= 0.01 * closed.sum(1)).all())


def _in_training_order(observation: Observation, layer: FirstLayer, split: _Split) -> _Split:
    """Each step's examples are those whose zeros fit the weights that the steps before it left."""
    training, steps = observation.training, step_count(observation)
    if training is None or steps == training.epochs or observation.clients:
        return split
    rate = training.optimizer.learning_rate * steps / training.epochs
    outputs = split.features @ layer.weights.T
    overlap = split.features @ split.features.T
    order: list[int] = []
    while len(order) < len(outputs):
        now = outputs - rate * overlap[:, order] @ split.errors[order]
        misfit = ((now > 0) == split.silent).sum(1).double()
        misfit[order] = math.inf
        order += misfit.argsort()[: min(training.batch_size or 1, len(now) - len(order))].tolist()
    return _Split(split.features[order], split.errors[order], split.silent[order])


@torch.enable_grad()
def _labels(
    observation: Observation, layer: FirstLayer, values: Tensor, errors: Tensor
) -> Tensor | None:
    """For each example, the label that sends back errors most like its own."""
    options, loss_fn = observation.labels, observation.loss_fn
    outputs, backward = layer.backward_at(values)
    if options is None:
        is_logits = isinstance(outputs, Tensor) and outputs.dim() == 2
        if not (is_logits and is_cross_entropy(loss_fn, outputs.shape[1], outputs)):
            if sum(head[0].numel() for head in heads_of(outputs, len(values))) > _MOST_OUTPUTS:
                return None
            at_outputs = _output_errors(outputs, backward, len(values) * errors)
            # Over several steps the errors drift from those at the starting weights.
            drift = 0.0 if step_count(observation) == 1 else _DRIFT
            return targets_for(loss_fn, outputs, at_outputs, drift)
        options = torch.arange(outputs.shape[1])
    options = options.to(values) if options.is_floating_point() else options.to(values.device)
    sent = (
        backward(loss_fn(outputs, option.expand(len(values), *option.shape))) for option in options
    )
    if options.is_floating_point():  # Real targets may differ in the size of their errors alone.
        fits = [-(own - errors).norm(dim=1) for own in sent]
    else:
        fits = [torch.cosine_similarity(own, errors, eps=1e-100) for own in sent]
    fit = torch.stack(fits, 1).nan_to_num()
    if observation.labels is None:
        return fit.argmax(1)
    return options[linear_sum_assignment(fit.numpy(), maximize=True)[1]]


def _output_errors(outputs: Any, backward: Callable[[Tensor], Tensor], errors: Tensor) -> Tensor:
    """The errors at the model's outputs that send back the layer's `errors`, by least squares."""
    rows = joined(heads_of(outputs, len(errors)))
    jacobians = torch.stack([backward(column.sum()) for column in rows.T], 2)
    solved = torch.linalg.lstsq(jacobians, errors[..., None], driver="gelsd").solution
    return solved[..., 0].to(rows)
