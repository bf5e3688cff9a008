"""The default attack wherever one layer may give the examples away."""

from dataclasses import replace
from typing import Any

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.observation import Observation

from ..attack import UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..crafted.attack import CraftedBins
from ..crafted.bins import find_bins
from ..steps import replayable
from .closed_form import ClosedForm, mismatch_of, part_of, rebuilt
from .reading import Reading
from .rest import joined, with_certified, without_certified

_MOST_MATCHED = 8
"""In a larger batch, matching does not catch up with what each example's own features give."""
_FEATURES_FRACTION = 0.4
"""Of the time, where matching follows."""
_UNREPORTED = 0.0, 0.0
"""The progress of a stage that matching may follow, which starts again from nothing."""
_NEAR = 0.05
"""A mismatch from which matching does better to go on than to start anew."""


def strongest(
    observation: Observation, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    """What one layer gives, if that is sure. Otherwise matching, unless it fits worse.

    The layer is read as bins if a malicious server crafted it, and else by the closed form.
    """
    device = next(observation.model.parameters()).device
    with borrowed_torch_generator(derive_seed(seed, "attack"), device):
        return _strongest(observation, budget, seed, matching)


def _strongest(
    observation: Observation, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    is_crafted = observation.crafted or find_bins(observation) is not None
    try:
        found = (
            CraftedBins().run(observation, budget, seed)
            if is_crafted
            else ClosedForm().read(observation, part_of(budget, 1.0, _UNREPORTED))
        )
    except InputError as reason:
        key = "crafted" if is_crafted else "closed_form"
        return _noting(_match(observation, budget, seed, matching), **{key: str(reason)})
    if isinstance(found, Reading):
        found = _from_reading(observation, found, budget, seed, matching)
    elif not (found.details["legible"] or found.details["interrupted"]):
        found = _or_matching(observation, found, budget, seed, matching, "crafted")
    budget.report(1)
    return found


def _from_reading(
    observation: Observation, reading: Reading, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    layer, certificate = reading.layer, reading.certificate
    count, known = layer.domain.count, int(certificate.certified.sum())
    beats_matching = layer.takes_examples or count > _MOST_MATCHED
    if not (layer.takes_examples or certificate.is_legible or known or reading.interrupted):
        matched = _match(observation, budget, seed, matching)
        return _noting(matched, closed_form="It did not separate the batch.")
    is_done = certificate.is_complete if layer.takes_examples else certificate.is_legible
    is_enough = beats_matching and is_done
    is_last = is_enough and certificate.is_complete
    fraction = 1.0 if is_last else 2 * _FEATURES_FRACTION if is_enough else _FEATURES_FRACTION
    solved = rebuilt(
        observation, reading, part_of(budget, fraction, (0, 1) if is_last else _UNREPORTED)
    )
    # A defence of the batch leaves the rows in doubt, however well they were separated.
    is_trusted = solved.details["certified"] >= known
    if solved.details["interrupted"] or solved.details["verified"] or (is_last and is_trusted):
        return solved
    is_subtractable = not certificate.is_complete and _has_labels(solved)
    if is_subtractable and (rest := without_certified(observation, reading, solved)):
        try:
            # A much smaller batch may well be separated in its turn.
            attack = strongest if 2 * known >= count else _match
            others = attack(rest, part_of(budget, 1.0), seed, matching)
        except KeyboardInterrupt:
            return _noting(solved, interrupted=True)
        if _has_labels(others):
            whole = _measured(observation, joined(solved, others), budget)
            return whole if whole.mismatch <= solved.mismatch else _as_ended(solved, others)
    if is_enough and is_trusted:
        return solved
    if certificate.certified.all() and solved.mismatch < _NEAR:
        matching = layer.domain.onward(observation, matching, reading, solved)
    found = _or_matching(observation, solved, budget, seed, matching, "closed_form")
    if found.method != solved.method and beats_matching and known and is_trusted:
        return with_certified(found, solved, certificate.certified.nonzero()[:, 0])
    return found


def _or_matching(
    observation: Observation,
    solved: Reconstruction,
    budget: Budget,
    seed: int,
    matching: Attack,
    key: str,
) -> Reconstruction:
    try:
        matched = _match(observation, budget, seed, matching)
    except KeyboardInterrupt:  # Matching had no guess yet.
        return _noting(solved, interrupted=True)
    # Measured again, since matching may have minimised another distance.
    if _has_labels(solved) and solved.mismatch < _measured(observation, matched, budget).mismatch:
        return _as_ended(solved, matched)
    return _noting(matched, **{key: "It was not verified, and fitted the update worse."})


def _measured(observation: Observation, found: Reconstruction, budget: Budget) -> Reconstruction:
    if not _has_labels(found):
        return found
    replayed = replayable(observation, budget.seconds)
    return replace(found, mismatch=mismatch_of(replayed, found.inputs, found.labels))


def _has_labels(found: Reconstruction) -> bool:
    """Without labels that the loss accepts, a guess cannot be replayed."""
    return found.labels.is_floating_point() or bool((found.labels != UNKNOWN_LABEL).any())


def _match(observation: Observation, budget: Budget, seed: int, matching: Attack) -> Reconstruction:
    return matching.run(observation, part_of(budget, 1.0), seed)


def _as_ended(found: Reconstruction, last: Reconstruction) -> Reconstruction:
    return _noting(found, interrupted=last.details.get("interrupted", False))


def _noting(found: Reconstruction, **details: Any) -> Reconstruction:
    return replace(found, details=found.details | details)
