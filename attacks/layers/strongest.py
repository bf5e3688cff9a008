"""The default attack wherever one layer may give the examples away."""

from dataclasses import replace
from typing import Any

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.observation import Observation

from ..attack import UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ..crafted.attack import CraftedBins
from ..crafted.bins import find_bins
from ..distortion import distortion_of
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
    is_crafted = observation.crafted or find_bins(observation) is not None
    with borrowed_torch_generator(derive_seed(seed, "attack"), device):
        found = (_by_bins if is_crafted else _by_separation)(observation, budget, seed, matching)
    budget.report(1)
    return found


def _by_bins(
    observation: Observation, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    try:
        found = CraftedBins().run(observation, budget, seed)
    except InputError as reason:
        return _noting(_match(observation, budget, seed, matching), crafted=str(reason))
    if found.details["legible"] or found.details["interrupted"]:
        return found
    return _or_matching(observation, found, budget, seed, matching, "crafted")


def _by_separation(
    observation: Observation, budget: Budget, seed: int, matching: Attack
) -> Reconstruction:
    try:
        reading = ClosedForm().read(observation, part_of(budget, 1.0, _UNREPORTED))
        _check_useful(reading)
    except InputError as reason:
        return _noting(_match(observation, budget, seed, matching), closed_form=str(reason))
    layer, certificate = reading.layer, reading.certificate
    solved = rebuilt(observation, reading, _rebuilding_budget(reading, budget))
    # A defence may leave the rows in doubt, however well they were separated.
    is_trusted = solved.details["certified"] >= certificate.certified.sum()
    if solved.details["interrupted"] or solved.details["verified"]:
        return solved
    if is_trusted and (
        whole := _with_the_rest(observation, reading, solved, budget, seed, matching)
    ):
        return whole
    if is_trusted and _is_enough(reading):
        return solved
    # Under a mask the mismatch says little, since a guess loses other entries than the truth did.
    is_near = solved.mismatch < _NEAR or distortion_of(observation).masked
    if is_trusted and is_near and certificate.certified.all():
        matching = layer.domain.onward(observation, matching, reading, solved)
    found = _or_matching(observation, solved, budget, seed, matching, "closed_form")
    keeps_rows = is_trusted and _beats_matching(reading) and certificate.certified.any()
    if found.method != solved.method and keeps_rows:
        return with_certified(found, solved, certificate.certified.nonzero()[:, 0])
    return found


def _check_useful(reading: Reading) -> None:
    has_rows = reading.certificate.is_legible or reading.certificate.certified.any()
    if not (has_rows or reading.layer.takes_examples or reading.interrupted):
        raise InputError("It did not separate the batch.")


def _beats_matching(reading: Reading) -> bool:
    return reading.layer.takes_examples or reading.layer.domain.count > _MOST_MATCHED


def _is_enough(reading: Reading) -> bool:
    """Whether matching the whole batch would add nothing to it."""
    certificate = reading.certificate
    is_done = certificate.is_complete if reading.layer.takes_examples else certificate.is_legible
    return is_done and _beats_matching(reading)


def _rebuilding_budget(reading: Reading, budget: Budget) -> Budget:
    """All the time that is left, but for what a later search may need."""
    if not _is_enough(reading):
        return part_of(budget, _FEATURES_FRACTION, _UNREPORTED)
    if not reading.certificate.is_complete:
        return part_of(budget, 2 * _FEATURES_FRACTION, _UNREPORTED)
    return part_of(budget, 1.0)


def _with_the_rest(
    observation: Observation,
    reading: Reading,
    solved: Reconstruction,
    budget: Budget,
    seed: int,
    matching: Attack,
) -> Reconstruction | None:
    """The certified examples, and an attack on what the others sent. None if that cannot be had."""
    if reading.certificate.is_complete or not _has_labels(solved):
        return None
    if not (rest := without_certified(observation, reading, solved)):
        return None
    # A much smaller batch may well be separated in its turn.
    attack = strongest if 2 * solved.details["certified"] >= len(solved.inputs) else _match
    try:
        others = attack(rest, part_of(budget, 1.0), seed, matching)
    except KeyboardInterrupt:
        return _noting(solved, interrupted=True)
    if not _has_labels(others):
        return None
    whole = _measured(observation, joined(solved, others), budget)
    return whole if whole.mismatch <= solved.mismatch else _as_ended(solved, others)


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
