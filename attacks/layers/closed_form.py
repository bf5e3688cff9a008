"""Separate a batch at a dense layer, and then rebuild each example from its own features."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.models.copying import copy_model
from harness.observation import Observation

from ..attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..distortion import distortion_of
from ..ignored import left_for_time, unmodelled_channel, unused_attachments, unused_tensors
from ..images.features import ITERATIONS
from ..informed import may_be_masked
from ..replay import BareReplay, Replay
from ..steps import replayable, step_count, surrogate_point
from .dense import DenseLayer
from .domain import domain_of
from .labels import labels_of
from .reading import Reading, is_late, read_layers
from .separation import Split

_REPLAYED = 1e-8
_SEARCH_FRACTION = 0.5
_FEATURES_FRACTION = 0.9
_STAGES = 8
"""The most sets of weights under which examples are rebuilt."""


@ATTACKS.register("spear")
@ATTACKS.register("closed-form")
class ClosedForm(Attack):
    """Read images or rows out of the first dense layer's update, often exactly.

    The layer needs a bias, and for a batch a ReLU before or after it. The message must be a
    gradient or an SGD update of at most 128 examples. If convolutions come first, each image is
    rebuilt from what the layer took of it, and is close but not exact. `spear` is another name for
    this attack. The result's `details` hold:

    - `layer`: the layer at which the batch was separated.
    - `from_features`: whether the images were rebuilt from their features.
    - `certified`: for how many examples the attacker is sure of what the first dense layer took.
      They come first, unless the examples are in the order of several steps.
    - `verified`: whether every one is certified and is the example itself. It is false if dropout,
      noise or a clamp before the layer may have changed an example.
    - `rank` and `rounds`: how many examples stand out in the update, and the rounds of search.

    Args:
        rounds: The most rounds of search at a layer. It ends sooner once it succeeds or stalls.

    Phong et al., "Privacy-Preserving Deep Learning via Additively Homomorphic Encryption", 2018.
    Dimitrov et al., "SPEAR: Exact Gradient Inversion of Batches in Federated Learning", 2024.
    """

    rounds: PositiveInt = 40

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        device = next(observation.model.parameters()).device
        with borrowed_torch_generator(derive_seed(seed, "attack"), device):
            return rebuilt(observation, self.read(observation, budget), budget)

    def read(self, observation: Observation, budget: Budget) -> Reading:
        return read_layers(observation, part_of(budget, _SEARCH_FRACTION, (0, 0.1)), self.rounds)


def rebuilt(observation: Observation, reading: Reading, budget: Budget) -> Reconstruction:
    """The examples and labels of a reading."""
    layer, certified = reading.layer, reading.certificate.certified
    domain, rank = layer.domain, len(reading.split)
    if layer.takes_examples:
        values, interrupted = domain.projected(layer.values(reading.split.features[:, :-1])), False
    else:
        own = part_of(budget, _FEATURES_FRACTION, (0.1, 1))
        values, interrupted = _from_features(observation, reading, own)
    # The rank is short where an example came twice, or left no gradient.
    rows = torch.arange(domain.count) % rank
    values = values[rows].to(next(observation.model.parameters()))
    labels = labels_of(observation, layer, values, reading.split[rows])
    replayed = replayable(observation, budget.seconds)
    mismatch = 1.0 if labels is None else mismatch_of(replayed, values, labels)
    if layer.takes_examples and rank == domain.count and reading.certificate.is_legible:
        # A replay settles what zeros cannot, where they are few or later steps moved them.
        certified = certified | (mismatch < _REPLAYED)
    certified = certified & ~_may_be_signs(observation, reading.split)
    verified = layer.takes_examples and bool(certified.all())
    if _needs_replay(observation, layer):
        verified &= mismatch < _REPLAYED
        certified = certified & verified
    verified = verified and layer.takes_unchanged(values)
    ignored = [
        *unused_tensors(
            observation,
            [name for used in reading.chain for name in used.names],
            "the closed form solves one layer",
        ),
        *unused_attachments(observation),
        *unmodelled_channel(observation, is_imitated=False),
        *left_for_time(observation, replayed),
    ]
    if rank < domain.count:
        ignored.append(
            f"Only {rank} of the {domain.count} {domain.inputs.noun}s stand out in that layer's "
            "update. The others are repeats of those."
        )
    details = {
        "verified": verified,
        "certified": int(certified.sum()),
        "layer": reading.chain[-1].name,
        "from_features": not layer.takes_examples,
        "rank": rank,
        "rounds": reading.rounds,
        "interrupted": interrupted or reading.interrupted,
        "ignored": ignored,
    }
    labels = torch.full((domain.count,), UNKNOWN_LABEL) if labels is None else labels.cpu()
    return Reconstruction(values.cpu(), labels, "closed-form", mismatch, details=details)


def _needs_replay(observation: Observation, layer: DenseLayer) -> bool:
    """Whether the update may separate perfectly into rows that are not the client's examples."""
    changes_batch = any(d.overrides("defend_batch") for d in observation.channel.defences)
    # Each step or client has a mask of its own, so no column need be missing from their sum.
    is_masked = may_be_masked(observation, layer.names[0])
    return changes_batch or is_masked or distortion_of(observation).unknown


def _may_be_signs(observation: Observation, split: Split) -> Tensor:
    """For each row. An example's signs are of rank one too, and may replay to the same message."""
    declared, sizes = distortion_of(observation), split.features[:, :-1].abs()
    shares = sizes / sizes.amax(1, keepdim=True)
    has_one_size = ((shares < 0.01) | (shares > 0.99)).all(1)
    return has_one_size & (declared.rounded or declared.unknown)


def _from_features(
    observation: Observation, reading: Reading, budget: Budget
) -> tuple[Tensor, bool]:
    """Each step's examples met the weights that the steps before it had left."""
    layer, split, training = reading.layer, reading.split, observation.training
    domain, steps, size = layer.domain, step_count(observation), len(split)
    like, labels = next(observation.model.parameters()), None
    known = int(reading.certificate.certified.sum())
    values = like.new_full((domain.count, *domain.inputs.example_shape), 0.5)
    if training and training.epochs == 1 and reading.is_in_order and size == len(values):
        labels = labels_of(observation, layer, values, split)
        size = size if labels is None else math.ceil(steps / _STAGES) * (training.batch_size or 1)
    # Without an order to replay, the weights of the middle step stand for all.
    middle = 0.0 if labels is not None else surrogate_point(steps)
    shift = {name: middle * change for name, change in observation.update.items()}
    # Rows that are no example's are not worth a descent. The certified ones come first.
    total = len(split) if reading.certificate.is_legible else known
    interrupted = reading.interrupted
    for start in range(0, total, size):
        if start and labels is not None and not interrupted and not is_late(budget):
            earlier = domain.examples(values[:start], labels[:start].to(like.device))
            shift = BareReplay(observation).unsent(earlier)
        model, end = copy_model(observation.model), min(start + size, total)
        for name, change in shift.items():
            model.get_parameter(name).data -= change.detach()
        share = (end - start) / (total - start)
        own = part_of(budget, share, (start / total, end / total))
        values[start:end], is_cut = domain.from_features(
            model, layer.name, split.features[start:end, :-1], own, 0 if interrupted else ITERATIONS
        )
        interrupted |= is_cut
    return values, interrupted


def part_of(budget: Budget, fraction: float, progress: tuple[float, float] = (0, 1)) -> Budget:
    """That fraction of the time that is left. Its work spans `progress` of the whole."""
    left = budget.seconds and max(fraction * (budget.seconds - budget.elapsed()), 1e-3)
    start, end = progress
    return Budget(left, lambda done: budget.report(start + done * (end - start)), budget.clock)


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
