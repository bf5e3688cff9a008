"""Epsilon of a repeated, Poisson-sampled Gaussian mechanism, and the noise that meets a target."""

import functools
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ..core.errors import InputError

_ORDERS = (1.01, 1.05, 1.1, 1.25, 1.5, 1.75, 2, 2.5, *range(3, 33), 48, 64, 128, 256, 512)
_RELATIVE_ERROR = 0.004
_MOST_FOR_PRV = 200
"""Past this Rényi bound the PRV's grid grows huge, and no epsilon there means anything."""
_MOST_STEPS_FOR_PRV = 2**20


def epsilon(rate: float, multiplier: float, steps: int, delta: float) -> float:
    """The upper bound of Opacus's PRV accountant (Gopi et al., 2021), or Rényi's if lower."""
    bound = renyi_epsilon(rate, multiplier, steps, delta)
    if not 0 < bound < _MOST_FOR_PRV or steps > _MOST_STEPS_FOR_PRV:
        return bound
    from opacus.accountants.analysis.prv import compose_heterogeneous

    # It raises where its arithmetic cannot reach so small a delta, and the other bound still holds.
    with suppress(ValueError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # One step's distribution serves a range of step counts, so that rounds can share it.
        one_step, error = _privacy_loss(
            rate, multiplier, 4 ** math.ceil(math.log2(steps) / 2), delta
        )
        composed = compose_heterogeneous([one_step], [steps])
        upper = composed.compute_epsilon(delta, delta / 1000, error)[2]
        return max(float(upper), 0.0) if upper < bound else bound
    return bound


def renyi_epsilon(rate: float, multiplier: float, steps: int, delta: float) -> float:
    from opacus.accountants.analysis import rdp  # Slow to import, and few runs need it.

    if not steps:
        return 0.0
    spent = steps * _divergences(rate, multiplier)
    with warnings.catch_warnings():
        # It warns when the best order is the first or the last. The bound holds all the same.
        warnings.simplefilter("ignore")
        found, _ = rdp.get_privacy_spent(orders=list(_ORDERS), rdp=spent, delta=delta)
    return max(float(found), 0.0)


def noise_for(target: float, spent: Callable[[float], float]) -> float | None:
    """A multiplier at which `spent` is at most `target`, and within 1% of it. None if none is."""
    low, high, multiplier = 0.0, math.inf, 1.0
    while low < 1e6 and high > 1e-3 and high > low * (1 + 1e-4):
        found = spent(multiplier)
        if 0.99 * target <= found <= target:
            return multiplier
        low, high = (multiplier, high) if found > target else (low, multiplier)
        # Epsilon falls about as the multiplier to the power 1.5.
        guess = multiplier * (max(found, 1e-9) / (0.995 * target)) ** (2 / 3)
        multiplier = guess if low < guess < high else math.sqrt(low * high)
    return high if high < math.inf else None


def most_tpr(epsilon: float, delta: float, fpr: float) -> float:
    """The highest true positive rate that (epsilon, delta)-DP allows any membership test at `fpr`.

    Kairouz et al., "The Composition Theorem for Differential Privacy", 2015.
    """
    if not (epsilon >= 0 and 0 <= delta <= 1 and 0 <= fpr <= 1):
        raise InputError(
            "epsilon must be at least 0, and delta and fpr from 0 to 1, not "
            f"{epsilon}, {delta} and {fpr}."
        )
    odds = math.exp(min(epsilon, 700))  # Any more would overflow.
    return min(odds * fpr + delta, 1 - (1 - delta - fpr) / odds, 1.0)


@functools.lru_cache(maxsize=4096)
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    from opacus.accountants.analysis import rdp

    return rdp.compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=list(_ORDERS))


@functools.lru_cache(maxsize=32)
def _privacy_loss(
    rate: float, multiplier: float, most_steps: int, delta: float
) -> tuple[Any, float]:
    """One step's, on `PRVAccountant`'s grid for `most_steps`, and that grid's error."""
    from opacus.accountants.analysis import prv

    rough = renyi_epsilon(rate, multiplier, max(most_steps // 2, 1), delta)
    error = _RELATIVE_ERROR * max(rough, 0.1)
    loss = prv.PoissonSubsampledGaussianPRV(rate, multiplier)
    reach = prv.compute_safe_domain_size([loss], [most_steps], error, delta / 1000)
    mesh = error / math.sqrt(most_steps * math.log(12_000 / delta) / 2)
    domain = prv.Domain.create_aligned(-reach, reach, mesh)
    truncated = prv.TruncatedPrivacyRandomVariable(loss, domain.t_min, domain.t_max)
    return prv.discretize(truncated, domain), error
