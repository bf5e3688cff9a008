"""The default gradient matching, which has no setting that must be chosen by hand.

**The distance.** When a small change of the pixels switches a ReLU on or off, the gradient jumps.
Those jumps act as noise, which is far stronger in some layers than in others. So the distance is a
Gaussian likelihood, which trusts noisy entries less. Each tensor's variance, and the covariances of
its rows and of its columns, are estimated from the residuals during the search.

**The prior.** It is total variation in brightness and colour jointly, with colour weighted three
times. At each step its gradient is scaled to `balance` times the length of the distance's gradient.
That ratio has no unit, so one value suits many models and channels. Except under top-k it is
applied image by image, so that an image with a faint trace is not blurred. By default it is `0.35 +
0.1 log2(images)`, and at most 0.6. Train-mode BatchNorm gets 0.9 of that, a wide head 0.75, a batch
under top-k 1.15, and signs, adaptive optimizers and transformers 0.65. Under known noise the weight
has a floor, that of a posterior for images as rough as CIFAR-10's.

**The step.** It starts at 0.15 and decays along a cosine. A transformer and train-mode BatchNorm
get 0.2. Two cases are prone to false fits, and get 0.3: a batch under top-k, and one image of at
least 12 pixels a side on a trained ReLU classifier.

**Errors in place of labels.** An update depends on the loss and the labels only through each
example's error at the model's outputs. So the search optimises those errors with the pixels, and
solves for the targets at the end. That serves any loss and several heads, and keeps a trained
model's confident predictions from trapping the search. Where the head's update can be solved, the
errors are known exactly and stay fixed.

**Coarse to fine.** Adam also steps on copies of the image at half the size, a quarter and so on,
down to 6 pixels a side. These move shapes and colours early, and fade out linearly.

**Smooth networks.** A few trial gradients show whether the model has kinks, as ReLU does. With no
kinks and no lossy channel, L-BFGS takes over after a quarter of the work, with a history of 100 to
500 steps. It drops the prior for the last 15%, to reach an exact fit. If a stage does not declare
what it does, the prior is dropped only once the mismatch is below 1e-4.

**Speed.** If 300 iterations or more are expected, one is recorded as a flat list of kernels, which
is checked against the plain code and then run in its place. `details["traced"]` says whether it
was. A model that cannot be recorded runs plainly, as do a wide head, train-mode BatchNorm and the
replay of DP-SGD. So does any search whose time budget the recording would use up.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from harness.core.errors import InputError
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ...attack import ATTACKS
from ...distortion import distortion_of
from ...informed import informed
from ...replay import check_replayable
from ..patches import find_patch_embedding
from .batch_norm import BatchNormDescent
from .cut import CutProblem, find_cut
from .descent import Descent
from .guess import Targets
from .lbfgs import HISTORY_COPIES
from .mixed import MixedProblem
from .problem import Problem
from .search import Matching, Pace, State
from .simulation import Route, Simulation
from .tokens import TokenProblem
from .tuning import best_route, default_balance, phases_of, regime_of
from .wide_head import WideHeadDescent, WideHeadProblem, wide_head

_TRACING_PAYS_AFTER = 300
"""Iterations. Recording one takes about as long as a hundred."""
_EXACT_FIT = 1e-4
"""A mismatch so low that the prior, and no distortion, is what keeps it from zero."""


@ATTACKS.register("matching")
class GradientMatching(Matching):
    """Self-tuning gradient matching for images, the default where no closed form applies.

    It changes random images until their update equals the observed one, and adapts its distance,
    prior and steps to the model and the channel. It works on any differentiable model and loss.

    Args:
        step_size: Adam's first step, in pixel values. It decays to zero along a cosine. By default
            it is between 0.15 and 0.3, by the kind of problem.
        balance: How strongly smooth images are preferred, as the length of the prior's gradient
            over that of the distance's. By default it follows from the number of images, the model
            and the channel.
        route: `replay` repeats the client's steps, and `surrogate` takes one gradient between their
            start and their end. `auto` replays unless that is too slow or ends in NaN, and matches
            only a wide head if there are more images than classes.
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.
    """

    step_size: PositiveFloat | None = None
    balance: Annotated[float, Field(ge=0, lt=1)] | None = None
    route: Literal["auto", "replay", "surrogate"] = "auto"

    def problem(self, observation: Observation) -> Problem:
        """As an attacker poses it who knows what the defences declare."""
        if not self.channel_aware:
            return self._plain_problem(observation)
        declared, observation = distortion_of(observation), informed(observation)
        if declared.sampled and (cut := find_cut(observation)):
            return CutProblem(observation, cut)
        is_mixed = declared.mixed and observation.inputs.known_count != 1
        return MixedProblem(observation) if is_mixed else self._plain_problem(observation)

    def replays(self, problem: Problem) -> bool:
        return self._route(problem) == "replay"

    def after_nan(self, problem: Problem) -> Matching:
        """Many long steps on a wrong guess can diverge, where one gradient cannot."""
        is_free = self.route == "auto" and problem.steps > 1
        return self.model_copy(update={"route": "surrogate"}) if is_free else self

    def more_copies(self, problem: Problem) -> int:
        return HISTORY_COPIES if problem.is_smooth else 0

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        if problem.solution is not None:
            yield from self._around_solution(problem, problem.solution, pace, generator)
            return
        descent = self._first_descent(problem, generator)
        yield descent.state
        step_size = self.step_size or regime_of(problem).step_size
        balance = default_balance(problem) if self.balance is None else self.balance
        phases = phases_of(problem, descent.simulation)
        expected = pace.expected_steps(self.cost(problem))
        reorderings = [] if descent.state.notes["head_solved"] else list(phases.reorderings)

        def adam(descent: Descent, until: float, steps_ahead: float) -> Iterator[State]:
            if _tracing_pays(descent, pace, steps_ahead):
                descent.trace(generator)
            while (progress := pace.progress / phases.lbfgs) < until:
                if reorderings and progress >= reorderings[0]:
                    del reorderings[0]
                    descent.reorder(generator, tries=pace.steps // 3)
                    descent.relabel(generator, tries=int(expected) // 3)
                descent.step(step_size, balance, progress)
                yield descent.state

        if phases.labels is None:
            yield from adam(descent, 1.0, expected)
        else:
            yield from adam(descent, phases.labels, expected * phases.labels * phases.lbfgs)
            descent = self._with_labels(problem, descent)
            yield from adam(descent, 1.0, expected - pace.steps)
        steps = descent.polish(balance, pace.is_late)
        for _ in takewhile(lambda _: pace.progress < phases.no_prior, steps):
            yield descent.state
        # Without the prior a search would fit a distortion that nobody declared.
        is_exact = problem.is_reproducible or descent.state.mismatch() < _EXACT_FIT
        if not pace.is_late():
            for _ in descent.polish(0.0, pace.is_late) if is_exact else steps:
                yield descent.state

    def _around_solution(
        self, problem: Problem, pixels: Tensor, pace: Pace, generator: torch.Generator
    ) -> Iterator[State]:
        """The pixels stay as they are. Only where no label can be read is there a search."""
        notes = {"traced": False, "head_solved": False, "patches_solved": True}
        if problem.labels is not None:
            simulation = self._simulation(problem, Targets.LABELS)
            yield State(simulation.start(pixels, problem.labels), simulation, notes)
            return
        simulation = self._simulation(problem, Targets.OUTPUT_GRADIENTS)
        descent = Descent(problem, simulation, pixels, problem.starting_errors(pixels, generator))
        while True:
            yield State(descent.guess, simulation, notes)
            descent.step(0.0, 0.0, pace.progress)

    def _first_descent(self, problem: Problem, generator: torch.Generator) -> Descent:
        pixels = problem.noise(generator)
        errors = problem.starting_errors(pixels, generator)
        head = problem.head if self.replays(problem) else None
        descent = _descent_of(problem)
        # Where predictions hardly vary, the labels fix the errors better than a search can.
        labels_suffice = problem.labels is not None and not problem.has_soft_labels
        labels_suffice &= problem.steps == 1 and problem.replays_errors
        if head is None and labels_suffice and problem.has_constant_predictions:
            simulation = self._simulation(problem, Targets.LABELS)
            return descent(problem, simulation, pixels, errors.argmin(1))
        simulation = self._simulation(problem, Targets.OUTPUT_GRADIENTS)
        return descent(problem, simulation, pixels, head.errors if head else errors, head)

    def _with_labels(self, problem: Problem, descent: Descent) -> Descent:
        """The same pixels under the client's own loss, with the labels that the errors suggest."""
        pixels, errors, _ = descent.guess
        labels = problem.labels_for(pixels, errors, mismatch=1.0)  # Never soft ones.
        assert labels is not None
        labelled = _descent_of(problem)(
            problem, self._simulation(problem, Targets.LABELS), pixels, labels
        )
        if problem.replays_errors:
            return labelled
        # A defence may have changed the labels before they left their mark.
        return min(labelled, descent, key=lambda one: one.state.mismatch())

    def _simulation(self, problem: Problem, targets: Targets) -> Simulation:
        return Simulation(
            problem,
            self._route(problem),
            targets,
            channel_aware=self.channel_aware,
            # Only the replay runs the forward passes that made the statistics, and no others.
            statistics="granted" if self.replays(problem) else "none",
            lean=True,
            straight_through=True,
        )

    def _route(self, problem: Problem) -> Route:
        if self.route == "surrogate" and problem.observation.training is None:
            raise InputError("route: the surrogate stands for local steps, and this is a gradient.")
        return best_route(problem) if self.route == "auto" else self.route

    def _plain_problem(self, observation: Observation) -> Problem:
        check_replayable(observation.model)
        inputs = observation.inputs
        if isinstance(inputs, ImageInput) and (
            found := find_patch_embedding(observation.model, inputs)
        ):
            return TokenProblem(observation, found)
        problem = Problem(observation)
        head = wide_head(problem) if self.route == "auto" else None
        return problem if head is None else WideHeadProblem(observation, head)


def _descent_of(problem: Problem) -> type[Descent]:
    if problem.is_matched_by_head:
        return WideHeadDescent
    return BatchNormDescent if problem.normalises_by_batch else Descent


def _tracing_pays(descent: Descent, pace: Pace, steps_ahead: float) -> bool:
    """`steps_ahead` follows from sizes alone, so a slow or busy machine may have time for fewer."""
    training = descent.problem.observation.training
    # The recording takes the examples one by one, which makes it dear to record and slow to run.
    if descent.simulation.route == "replay" and training and training.rule.per_example:
        return False
    # A mismatch is about a third of an iteration, so this many cost as much as the recording.
    return steps_ahead >= _TRACING_PAYS_AFTER and pace.has_time_for(
        descent.state.mismatch, _TRACING_PAYS_AFTER
    )
