"""The default attack, which has no setting that must be chosen by hand."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat

from harness.channel.compressors.sparse import TopK
from harness.core.errors import InputError

from ...attack import ATTACKS
from .descent import Descent
from .lbfgs import HISTORY_COPIES
from .priors import default_balance
from .problem import Problem
from .pyramid import has_halvings
from .search import Matching, Pace, State
from .simulation import Route, Simulation

_STEP, _LONG_STEP = 0.15, 0.3
_DEAREST_REPLAY = 0.15
"""In nominal seconds for one iteration. Beyond it, more iterations of SME do better."""
_MOST_REPLAYED_STEPS = 32
_TRACING_PAYS_AFTER = 300
"""Iterations. Recording one takes about as long as a hundred."""
_LABELS_FROM = 0.6
"""Where free errors are an approximation, the share of the work after which labels take over."""
_REORDER_AT = (0.1, 0.25, 0.45, 0.7)
_POLISH_FROM = 0.25
"""On a smooth network, the share of the work after which L-BFGS takes over."""
_UNBIASED_FROM = 0.85
"""The share after which it drops the prior, which would keep it from an exact fit."""


@ATTACKS.register("matching")
class GradientMatching(Matching):
    """Self-tuning gradient matching.

    Adam moves the pixels and each example's free error. The distance is a likelihood whose noise
    is estimated from the residuals, and the smoothness prior is weighed against its gradient.
    Where the head's update can be solved, its errors are held and its features are matched too.

    Args:
        step_size: Adam's first step, in pixel values. It decays to zero along a cosine. By default
            it is 0.15, or 0.3 where a search is prone to false fits.
        balance: The length of the prior's gradient over that of the distance's. By default it
            follows from the number of images, the model's BatchNorm mode and the channel.
        route: `replay` repeats the client's steps, and `surrogate` takes one gradient between
            its start and its end (SME). `auto` replays unless that is too dear, or the
            optimizer is adaptive.
    """

    step_size: PositiveFloat | None = None
    balance: Annotated[float, Field(ge=0, lt=1)] | None = None
    route: Literal["auto", "replay", "surrogate"] = "auto"

    def replays(self, problem: Problem) -> bool:
        return self._route(problem) == "replay"

    def more_copies(self, problem: Problem) -> int:
        return HISTORY_COPIES if problem.is_smooth else 0

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        route = self._route(problem)
        simulate = partial(
            Simulation,
            problem,
            route,
            channel_aware=self.channel_aware,
            # Only the replay runs the forward passes that made the statistics, and no others.
            statistics="granted" if route == "replay" else "none",
            lean=True,
        )
        pixels = problem.noise(generator)
        errors = problem.starting_errors(pixels, generator)
        if head := problem.head if route == "replay" else None:
            errors = head.errors
        # Where predictions hardly vary, the labels fix the errors better than a search can.
        is_labelled = (
            head is None and problem.labels is not None and problem.steps == 1 and problem.is_steady
        )
        targets = errors.argmin(1) if is_labelled else errors
        descent = Descent(problem, simulate(free_errors=not is_labelled), pixels, targets, head)
        yield descent.state

        is_relaxed = route == "replay" and not (is_labelled or problem.has_one_error_each)
        # Outside cross-entropy, nothing but the labels says how a batch shares its mean error.
        is_loose = route == "replay" and not problem.is_classifier and problem.inputs.count > 1
        needs_labels = (is_relaxed or is_loose) and problem.labels is not None
        polishes = problem.is_smooth and route == "replay" and (needs_labels or not is_relaxed)
        end = _POLISH_FROM if polishes else 1.0
        expected = pace.expected_steps(self.cost(problem))
        if expected * (_LABELS_FROM * end if needs_labels else 1) >= _TRACING_PAYS_AFTER:
            descent.trace(generator)
        step_size, balance = self._step_size_and_balance(problem)
        reorderings = [] if head else list(_REORDER_AT)
        while (share := pace.share / end) < 1:
            if needs_labels and share >= _LABELS_FROM and descent.simulation.free_errors:
                pixels, errors, _ = descent.guess
                labels = problem.labels_for(pixels, errors, mismatch=1.0)  # Never soft ones.
                assert labels is not None
                descent = Descent(problem, simulate(free_errors=False), pixels, labels)
                if expected - pace.steps >= _TRACING_PAYS_AFTER:
                    descent.trace(generator)
            if reorderings and share >= reorderings[0]:
                del reorderings[0]
                descent.reorder(generator, tries=pace.steps // 3)
            descent.step(step_size, balance, share)
            yield descent.state
        for _ in descent.polish(balance, pace.is_late):
            yield descent.state
            if pace.share >= _UNBIASED_FROM:
                break
        for _ in () if pace.is_late() else descent.polish(0.0, pace.is_late):
            yield descent.state

    def _step_size_and_balance(self, problem: Problem) -> tuple[float, float]:
        count = problem.inputs.count
        step_size, balance = _STEP, default_balance(count, problem.normalises_by_batch)
        if isinstance(problem.observation.channel.compressor, TopK) and count > 1:
            # So few entries leave many false fits. Longer steps and more prior shake them off.
            step_size, balance = _LONG_STEP, 1.15 * balance
        is_trained = problem.is_classifier and not (problem.is_steady or problem.is_smooth)
        if count == 1 and is_trained and has_halvings(problem.inputs.shape):
            # Its filters trap patches of false texture, and coarse levels shorten the finest step.
            step_size = _LONG_STEP
        return self.step_size or step_size, balance if self.balance is None else self.balance

    def _route(self, problem: Problem) -> Route:
        if self.route == "surrogate" and problem.observation.training is None:
            raise InputError("route: the surrogate stands for local steps, and this is a gradient.")
        is_dear = problem.steps > _MOST_REPLAYED_STEPS or (
            problem.nominal_seconds(True) > max(_DEAREST_REPLAY, 2 * problem.nominal_seconds(False))
        )
        if self.route != "auto":
            return self.route
        # An adaptive optimizer's steps are nearly signs, whose derivative is zero or a spike.
        return "surrogate" if problem.is_adaptive or (is_dear and problem.steps > 1) else "replay"
