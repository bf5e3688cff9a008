"""What the default attack chooses from a problem: its route, its steps and its phases."""

import math
from dataclasses import dataclass, replace

from .guess import Targets
from .problem import Problem
from .pyramid import has_halvings
from .signs import shows_signs
from .simulation import Route, Simulation

_DEAREST_REPLAY = 0.15
"""In nominal seconds for one iteration. Beyond it, more iterations of SME do better."""
_MOST_REPLAYED_STEPS = 32


def best_route(problem: Problem) -> Route:
    if problem.needs_surrogate:
        return "surrogate"
    affordable = max(_DEAREST_REPLAY, 2 * problem.nominal_seconds(replayed=False))
    is_dear = problem.steps > _MOST_REPLAYED_STEPS or problem.nominal_seconds(True) > affordable
    return "surrogate" if is_dear and problem.steps > 1 else "replay"


@dataclass(frozen=True)
class Regime:
    """A kind of problem. `benchmarks/inversion_tuning.py` sweeps these.

    Attributes:
        step_size: Adam's first, in pixel values.
        prior_factor: Multiplies the usual weight of total variation.
    """

    step_size: float
    prior_factor: float = 1.0


USUAL = Regime(step_size=0.15)
TOP_K_BATCH = Regime(step_size=0.3, prior_factor=1.15)
"""So few entries leave many false fits. Longer steps and more prior shake them off."""
TRAINED_ONE_IMAGE = Regime(step_size=0.3)
"""Trained filters trap patches of false texture, and coarse levels shorten the finest step."""
SIGNS = Regime(step_size=0.15, prior_factor=0.65)
"""Signs say little of contrast, so the full prior would fade the images."""
TOKENS = Regime(step_size=0.2, prior_factor=0.65)
"""Behind a layer norm, a vivid image pulls so weakly that the full prior would blur it."""
WIDE_HEAD = Regime(step_size=0.15, prior_factor=0.75)
"""Its jitter already does some of the prior's work."""
BATCH_NORM = Regime(step_size=0.2, prior_factor=0.9)
"""In train mode. Long steps shake off the false texture that fits the noise of its gradient."""

_ONE_IMAGE_BALANCE, _BALANCE_PER_DOUBLING, _MOST_BALANCE = 0.35, 0.1, 0.6
"""More images leave more to the prior."""


def regime_of(problem: Problem) -> Regime:
    if problem.is_matched_by_position:
        return TOKENS
    if problem.is_matched_by_head:
        return WIDE_HEAD
    if problem.normalises_by_batch:
        return BATCH_NORM
    if problem.is_adaptive or shows_signs(problem.observation):
        return SIGNS
    if problem.inputs.count > 1:
        return TOP_K_BATCH if problem.distortion.keeps_largest else USUAL
    is_trained = problem.is_classifier and not problem.has_constant_predictions
    if is_trained and has_halvings(problem.inputs.shape) and not problem.is_smooth:
        return TRAINED_ONE_IMAGE
    return USUAL


def default_balance(problem: Problem) -> float:
    """The length of the prior's gradient over that of the distance's."""
    balance = _ONE_IMAGE_BALANCE + _BALANCE_PER_DOUBLING * math.log2(problem.inputs.count)
    return min(balance, _MOST_BALANCE) * regime_of(problem).prior_factor


@dataclass(frozen=True)
class Phases:
    """When a search changes its method.

    Attributes:
        lbfgs: The fraction of the work after which L-BFGS takes over from Adam. 1 is never.
        no_prior: The fraction after which L-BFGS drops the prior, to reach an exact fit.
        labels: The fraction of Adam's part after which labels replace the output gradients.
        reorderings: Those at which examples are swapped between the client's steps, and hidden
            labels are searched for.
    """

    lbfgs: float = 1.0
    no_prior: float = 0.85
    labels: float | None = None
    reorderings: tuple[float, ...] = (0.1, 0.25, 0.45, 0.7)


ADAM = Phases()
ADAM_THEN_LABELS = Phases(labels=0.6)
ADAM_THEN_LBFGS = Phases(lbfgs=0.25)
ADAM_THEN_LABELS_THEN_LBFGS = Phases(labels=0.6, lbfgs=0.25)
_EARLY_LABELS, _EARLY_REORDERINGS = 0.24, (0.04, 0.1, 0.25, 0.45)
"""Hidden labels must be found before the pixels have made up for the wrong ones."""


def phases_of(problem: Problem, simulation: Simulation) -> Phases:
    phases = _usual_phases(problem, simulation)
    if not problem.has_hidden_labels:
        return phases
    return replace(phases, labels=phases.labels and _EARLY_LABELS, reorderings=_EARLY_REORDERINGS)


def _usual_phases(problem: Problem, simulation: Simulation) -> Phases:
    """L-BFGS needs a smooth model, and a simulation that the true data would fit."""
    if simulation.route == "surrogate":
        return ADAM
    is_smooth = problem.is_smooth and not problem.is_matched_by_position
    if simulation.targets is Targets.OUTPUT_GRADIENTS:
        # Outside cross-entropy, nothing but the labels says how a batch divides its mean error.
        is_ambiguous = not problem.is_classifier and problem.inputs.count > 1
        needs_real_targets = problem.replays_labels and not problem.replays_errors
        is_inexact = not problem.has_one_error_each or needs_real_targets
        if (is_inexact or is_ambiguous) and problem.labels is not None:
            return ADAM_THEN_LABELS_THEN_LBFGS if is_smooth else ADAM_THEN_LABELS
        if not problem.has_one_error_each:
            return ADAM
    return ADAM_THEN_LBFGS if is_smooth else ADAM
