"""The attack of a server that chose the weights."""

from contextlib import suppress

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.observation import Observation

from ..attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..distortion import distortion_of
from ..ignored import unmodelled_channel, unused_attachments, unused_tensors
from ..images.features import ITERATIONS
from ..layers.closed_form import mismatch_of
from ..layers.dense import DenseLayer, dense_layers
from ..layers.domain import Domain, domain_of
from ..steps import is_linear, replayable, step_count
from .bins import Bins, Contents
from .labels import LabelReader

_SAME = 0.02
"""Rows that differ by less than this part of their length are one example."""
_LEGIBLE = 0.3
"""Rows that know nothing of their bins lie about 0.7 deviations outside them."""
_FEATURES_FRACTION = 0.8
_REPLAYED = 1e-6


@ATTACKS.register("crafted")
class CraftedBins(Attack):
    """Read images or rows from the reply to weights that `harness.craft` made.

    Those weights sort the examples into bins. A bin that holds one example gives it exactly, and
    one that holds several gives a mixture. The examples that seem to have been alone come first in
    the result. The mixtures follow, and are repeated to make up the count. A bin tells one number
    about its example's target, so targets of several numbers come back as -1 unless they were
    granted. The `details` hold:

    - `layer` and `bins`: the crafted layer's name, and its number of units.
    - `occupied`: how many different examples or mixtures were read.
    - `pure`: how many seem to have been alone. Each lies within its own bin, has the error of a
      single label, and is possible data. Under regression on plain numbers, many mixtures pass
      those checks too.
    - `legible`: whether the typical example lies near its own bin. If not, the default attack also
      runs gradient matching, and returns whichever fits the update better.
    - `verified`: whether every example was alone, and a replay of them gives the update.
    - `labels_certain`: whether the errors told the labels clearly. Momentum, a short last batch,
      noise and drift can prevent that, and the labels are then a best guess.
    - `from_features`: whether the images came from features, so that they are close and not exact.

    Args:
        iterations: The steps of the descent from features to images, where convolutions come first.

    Fowl et al., "Robbing the Fed: Directly Obtaining Private Data in Federated Learning with
    Modified Models", 2022.
    """

    iterations: PositiveInt = ITERATIONS

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        device = next(observation.model.parameters()).device
        with borrowed_torch_generator(derive_seed(seed, "attack"), device):
            return self._read(observation, budget)

    def _read(self, observation: Observation, budget: Budget) -> Reconstruction:
        domain = domain_of(observation.inputs)
        bins = Bins(observation, domain.count)
        domain.check_size(observation)
        found, first = bins.contents(), _first_layer(observation, domain, bins)
        found = _distinct(found if first is None else _on_grid(found, first))
        is_precise = _is_undistorted(observation) and step_count(observation) == 1
        reader = LabelReader(observation, domain, bins.layer, found.errors, is_precise)
        displacements = bins.displacements(found)
        is_legible = bool(displacements.median() < _LEGIBLE)
        is_pure = _is_pure(found, first, displacements, reader.misfits(found.errors), is_precise)
        is_pure &= is_legible
        chosen = (~is_pure).byte().argsort(stable=True)[: domain.count]
        found, pure = found[chosen], int(is_pure[chosen].sum())

        if first is None:
            left = budget.seconds and _FEATURES_FRACTION * budget.seconds - budget.elapsed()
            own = Budget(None if left is None else max(left, 1e-9), budget.report, budget.clock)
            values, interrupted = domain.from_features(
                observation.model, bins.layer, found.features, own, self.iterations
            )
        else:
            values, interrupted = domain.projected(first.values(found.features)), False
        rows = _filled(len(chosen), pure, domain.count)
        values = values[rows].to(next(observation.model.parameters()).dtype)
        labels = reader.labels(found.errors[rows])
        replayed = replayable(observation, budget.seconds)
        mismatch = 1.0 if labels is None else mismatch_of(replayed, values, labels)
        budget.report(1)

        details = {
            "layer": bins.layer,
            "bins": len(bins),
            "occupied": len(chosen),
            "pure": pure,
            "legible": is_legible,
            "verified": pure == domain.count and mismatch < _REPLAYED,
            "labels_certain": is_legible and labels is not None and reader.is_certain(found.errors),
            "from_features": first is None,
            "interrupted": interrupted,
            "ignored": [
                *unused_tensors(observation, bins.names, "the bins lie in one layer"),
                *unused_attachments(observation),
                *unmodelled_channel(observation, is_imitated=False),
                *_shortfalls(observation, domain.count, len(chosen), labels is not None),
            ],
        }
        labels = torch.full((domain.count,), UNKNOWN_LABEL) if labels is None else labels
        return Reconstruction(values, labels, "crafted", mismatch, details=details)


def _is_undistorted(observation: Observation) -> bool:
    return distortion_of(observation).exact and is_linear(observation)


def _first_layer(observation: Observation, domain: Domain, bins: Bins) -> DenseLayer | None:
    """The bins' layer, if it takes the examples themselves."""
    with suppress(InputError):
        first = next(dense_layers(observation, domain))
        return first if first.takes_examples and first.names == bins.names else None
    return None


def _on_grid(found: Contents, first: DenseLayer) -> Contents:
    """An example's scale rests on one entry of the bias. The data's grid undoes its rounding."""
    origin = first.values(torch.zeros_like(found.features[:1]))
    factors = first.domain.scales_onto_grid(first.values(found.features), origin)
    return Contents(found.features * factors[:, None], found.errors / factors, found.bins)


def _distinct(found: Contents) -> Contents:
    """Without the weaker copies of an example that drifted across a threshold."""
    distances = torch.cdist(found.features, found.features)
    lengths = found.features.norm(dim=1, keepdim=True)
    # Examples may be much alike, as rows of a table are, and still be told apart.
    spread = (found.features - found.features.median(0).values).norm(dim=1, keepdim=True)
    is_new = ~(distances < _SAME * lengths.minimum(spread)).tril(-1).any(1)
    return found[is_new]


def _is_pure(
    found: Contents,
    first: DenseLayer | None,
    displacements: Tensor,
    misfits: Tensor,
    is_precise: bool,
) -> Tensor:
    """Whether each bin passes the checks that a mixture tends to fail.

    A single example lies within its bin, has the error of one label, and is possible data. Where
    the update is not precise, each check is as strict as the typical bin allows.
    """
    slack = 0 if is_precise else 8
    is_pure = displacements <= min(1e-3 + slack * float(displacements.median()), _LEGIBLE)
    is_pure &= misfits <= min(0.005 + slack * float(misfits.median()), 0.1)
    if first is None:
        return is_pure
    singly = first.values(found.features).split(1)
    is_unmixed = torch.tensor([first.domain.is_unmixed(one) for one in singly])
    is_possible = torch.tensor([first.domain.is_possible(one) for one in singly])
    if is_precise or is_possible[is_pure].double().mean() > 0.8:
        is_pure &= is_possible
    # Data on a grid gives a check that no mixture passes.
    return is_unmixed if is_unmixed[is_pure].double().mean() > 0.5 else is_pure | is_unmixed


def _filled(occupied: int, pure: int, count: int) -> Tensor:
    """Each bin once, and then the mixtures again, since they hold the examples that are missing."""
    repeated = torch.arange(pure if pure < occupied else 0, occupied)
    return torch.cat(
        [torch.arange(occupied), repeated[torch.arange(count - occupied) % len(repeated)]]
    )


def _shortfalls(observation: Observation, count: int, occupied: int, has_labels: bool) -> list[str]:
    sentences = []
    if occupied < count:
        sentences.append(
            f"Only {occupied:,} bins stand out for the {count:,} {observation.inputs.noun}s. The "
            "others are repeats of those."
        )
    if not has_labels:
        sentences.append("It did not read the targets: a bin tells only one number about each.")
    if not _is_undistorted(observation):
        sentences.append(
            "The weights were not chosen for what this client does to its update. A server that "
            "allowed for it might read more."
        )
    return sentences
