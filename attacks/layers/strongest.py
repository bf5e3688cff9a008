"""The default attack wherever one layer may give the examples away."""

from dataclasses import replace
from typing import Any

from harness.core.errors import InputError
from harness.observation import Observation

from ..attack import UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..crafted.attack import CraftedBins
from ..crafted.bins import find_bins
from ..steps import replayable
from .closed_form import ClosedForm, mismatch_of

_CLOSED_FORM_FRACTION = 0.5


def strongest(
    observation: Observation, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    """What one layer gives, if that is sure. Otherwise matching, unless it fits worse.

    The layer is read as bins if a malicious server crafted it, and else by the closed form.
    """
    is_crafted = observation.crafted or find_bins(observation) is not None
    solver, key = (CraftedBins(), "crafted") if is_crafted else (ClosedForm(), "closed_form")
    own = Budget(budget.seconds and _CLOSED_FORM_FRACTION * budget.seconds, None, budget.clock)
    try:
        solved = solver.run(observation, budget if is_crafted else own, seed)
    except InputError as reason:
        return _noting(_match(observation, budget, seed, matching), **{key: str(reason)})
    if solved.details["legible" if is_crafted else "verified"] or solved.details["interrupted"]:
        budget.report(1)
        return solved
    try:
        matched = _match(observation, budget, seed, matching)
    except KeyboardInterrupt:  # Matching had no guess yet.
        return _noting(solved, interrupted=True)
    # Measured again, since matching may have minimised another distance.
    if _has_labels(solved) and solved.mismatch < (
        mismatch_of(replayable(observation, budget.seconds), matched.inputs, matched.labels)
        if _has_labels(matched)
        else matched.mismatch
    ):
        return _noting(solved, interrupted=matched.details.get("interrupted", False))
    return _noting(matched, **{key: "It was not verified, and fitted the update worse."})


def _has_labels(found: Reconstruction) -> bool:
    """Without labels that the loss accepts, a guess cannot be replayed."""
    return found.labels.is_floating_point() or bool((found.labels != UNKNOWN_LABEL).any())


def _match(observation: Observation, budget: Budget, seed: int, matching: Attack) -> Reconstruction:
    left = budget.seconds and max(budget.seconds - budget.elapsed(), 1e-3)
    return matching.run(observation, Budget(left, budget.report, budget.clock), seed)


def _noting(found: Reconstruction, **details: Any) -> Reconstruction:
    return replace(found, details=found.details | details)
