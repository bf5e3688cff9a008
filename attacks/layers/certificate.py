"""Checks of a split that a mixture of examples fails."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from harness.observation import Observation

from ..steps import step_count
from .dense import DenseLayer
from .low_rank import LowRank
from .separation import Split

_MOST_BLUR = 0.05
"""Five deviations of the noise, so that a certified example's features are within 1%."""
_LEGIBLE = 0.2
"""A search that has found nothing leaves a misfit of about a half."""
_STRAY_UNITS = 0.01
"""Over several steps a unit may open and close again."""
_FEWEST_OPEN = 0.25
"""The part of an example's open units that must carry an error. Dropout silences some."""


@dataclass(frozen=True, eq=False)
class Certificate:
    """What the attacker can tell of a split.

    Attributes:
        certified: For each row, whether it is surely what the layer took of one example.
        is_complete: Whether no search could find a better split.
        pinned: How many rows' errors their zeros leave no freedom.
        misfit: How much of a typical row lies where a ReLU allows nothing. 0 is a perfect fit.
    """

    certified: Tensor
    is_complete: bool
    pinned: int
    misfit: float

    @property
    def is_legible(self) -> bool:
        """Whether most rows are near an example's, if not surely so."""
        return self.is_complete or self.misfit < _LEGIBLE

    def beats(self, other: "Certificate", margin: float = 0.0) -> bool:
        """By a misfit that is lower by the fraction `margin`, if by nothing else."""
        own, theirs = ((c.is_complete, int(c.certified.sum()), c.pinned) for c in (self, other))
        return own > theirs or (own == theirs and self.misfit < (1 - margin) * other.misfit)


def certify(
    observation: Observation, layer: DenseLayer, factors: LowRank, split: Split
) -> Certificate:
    """A row is certified by its own zeros or the data's grid, or all are by their errors' zeros."""
    count, features = layer.domain.count, split.features[:, :-1]
    is_sound, is_proven = split.blur < _MOST_BLUR, torch.zeros(len(split), dtype=torch.bool)
    misfits, pinned = [], 0
    if layer.takes_examples:
        domain, values = layer.domain, layer.values(features)
        is_sound = torch.tensor([domain.is_possible(one) for one in values.split(1)])
        is_sound &= factors.residual <= 0.01
        is_proven = _is_on_grid(layer, values, 1e-4 + 100 * factors.residual)
    if layer.has_zeros:
        misfits.append(_share(features, features < 0))
        if factors.rank > 1:
            is_positive = ((split.features > 0) | split.absent).all(1)
            is_proven |= is_positive & factors.features.is_pinned(split.absent)
    is_whole = is_firm = count == 1 and bool(is_sound.all())
    if layer.gates is not None and count > 1:
        closed = _closed_units(layer, split)
        misfits.append(_share(split.errors, closed))
        is_pinned = partial(factors.errors.is_pinned, split.silent)
        pinned = 1 if factors.rank == 1 else int(is_pinned(firmly=False).sum())
        # One example's features are right only if the errors of all the others are.
        strays = _STRAY_UNITS if step_count(observation) > 1 else 0.0
        is_whole = pinned == factors.rank and _errors_fit(factors, split, closed, strays)
        is_whole &= bool(is_sound.all()) or not layer.takes_examples
        is_whole &= factors.rank == count or factors.residual <= 1e-4
        # Examples whose errors are proportional share one row, and their errors do not show it.
        is_firm = is_whole and factors.rank == count and bool(is_pinned().all())
    certified = is_sound & (is_proven | is_firm)
    is_complete = is_whole or bool(certified.all())
    if not layer.takes_examples and observation.training and observation.training.epochs > 1:
        certified = torch.zeros_like(certified)  # A row is a mean of features that changed.
    return Certificate(certified, is_complete, pinned, max(misfits, default=0.0))


def _is_on_grid(layer: DenseLayer, values: Tensor, tolerance: float) -> Tensor:
    domain = layer.domain
    # An example with a small error can take up a trace of another, which projecting would hide.
    is_clean = (values - domain.projected(values)).flatten(1).abs().amax(1) <= tolerance
    if is_clean.all() and domain.is_unmixed(values):
        return is_clean
    return is_clean & torch.tensor([domain.is_unmixed(one) for one in values.split(1)])


def _closed_units(layer: DenseLayer, split: Split) -> Tensor:
    """Those that are clearly closed for an example, before the client's steps and after them."""
    gates = (split.features @ layer.gates_in_time.mT).amax(0)
    margin = (split.blur.clamp(max=_MOST_BLUR) + 1e-5) * gates.square().mean(1).sqrt()
    return gates < -margin[:, None]


def _errors_fit(factors: LowRank, split: Split, closed: Tensor, strays: float) -> bool:
    """No error passes through a closed ReLU, and some do through the open ones."""
    if ((closed & ~split.silent).sum(1) > strays * closed.sum(1)).any():
        return False
    # With one output, two examples' errors cancel wherever their ReLUs agree.
    is_open, silent = (mask[:, factors.errors.live] for mask in (~closed, split.silent))
    return bool(((is_open & ~silent).sum(1) >= _FEWEST_OPEN * is_open.sum(1)).all())


def _share(rows: Tensor, where: Tensor) -> float:
    return float(((rows * where).norm(dim=1) / rows.norm(dim=1)).nan_to_num(1.0).mean())
