"""What all matching attacks share: restarts, the budget, early stopping and Ctrl-C.

Given both `iterations` and a time budget, a search ends at the first of them. A restart that ends
in NaN counts with its last finite guess, which is noted every 25 iterations. If all end so, two
more are tried, and a `RunError` means that no finite guess was noted. Ctrl-C returns the best guess
so far, with `details["interrupted"]` set.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from harness.core.errors import InputError, RunError
from harness.core.randomness import borrowed_torch_generator, derive_seed, torch_stream
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation

from ...attack import ATTACKS, UNKNOWN_LABEL, Attack, Budget, Reconstruction
from ...ignored import left_for_time, unmodelled_channel, unused_attachments, unused_tensors
from ...replay import known_differences
from ..errors import has_batch_outputs
from .guess import Guess, Targets
from .in_time import in_time
from .labelling import groups
from .problem import Problem
from .simulation import Simulation, cosine_distance

_NOMINAL_SECONDS = 30
_FEWEST_ITERATIONS, _MOST_ITERATIONS = 200, 1000
_MOST_SMOOTH_ITERATIONS = 2400
"""Without jumps in the gradient, the fit goes on improving."""
_SPARE_RESTARTS = 2
_CHECK_EVERY = 25


@dataclass
class Pace:
    """How far one restart has come, by its steps or its time, whichever is further."""

    budget: Budget
    iterations: int | None
    deadline: float | None
    steps: int = 0
    progress: float = 0.0
    _start: float | None = None

    def advance(self) -> None:
        self.steps += 1
        self.progress = self.steps / self.iterations if self.iterations else 0.0
        if self.deadline is not None:
            now = self.budget.elapsed()
            if self._start is None:  # Preparation is over, so the schedule gets what is left.
                self._start = now
            # Judging the result takes about as long as this many more steps.
            reserve = 3 * (now - self._start) / self.steps
            left = self.deadline - reserve - self._start
            self.progress = max(self.progress, (now - self._start) / left if left > 0 else 1.0)

    def is_late(self) -> bool:
        return self.deadline is not None and self.budget.elapsed() >= self.deadline

    def has_time_for(self, work: Callable[[], object], times: int) -> bool:
        """Under a deadline, this does the work once to time it."""
        if self.deadline is None:
            return True
        start = self.budget.elapsed()
        work()
        now = self.budget.elapsed()
        return now + times * (now - start) < self.deadline

    def expected_steps(self, seconds_each: float) -> float:
        by_time = math.inf if self.deadline is None else self.deadline - self.budget.elapsed()
        return min(self.iterations or math.inf, by_time / seconds_each)


@dataclass(frozen=True)
class State:
    """A search's current guess, the simulation that it belongs to, and notes for `details`."""

    guess: Guess
    simulation: Simulation
    notes: dict[str, Any] = field(default_factory=dict)

    @torch.no_grad()
    def mismatch(self) -> float:
        if not self.guess.is_finite():
            return math.nan
        valid = self.guess._replace(pixels=self.guess.pixels.clamp(0, 1))
        return float(cosine_distance(self.simulation(valid)[0], self.simulation.target))


class Matching(Attack):
    """A search for images whose update matches the observed one.

    Args:
        iterations: For each restart. By default they fill the time budget, or without one, are
            between 200 and 1,000 by the size of the problem, or 2,400 for a smooth network.
        restarts: Independent searches, which share the time. The best fit is returned.
        tolerance: Stop once the mismatch is this low.
        channel_aware: False is the naive attack, which takes what arrived for the raw update.
    """

    iterations: PositiveInt | None = None
    restarts: PositiveInt = 1
    tolerance: NonNegativeFloat = 1e-12
    channel_aware: bool = True

    @abstractmethod
    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        """Yield the start, then the state after each step. Returning means convergence."""

    def problem(self, observation: Observation) -> Problem:
        return Problem(observation)

    def replays(self, problem: Problem) -> bool:
        """Whether an iteration repeats the client's steps. Otherwise it takes one gradient."""
        return True

    def after_nan(self, problem: Problem) -> "Matching":
        """The attack for the further restarts, while all so far have ended in NaN."""
        return self

    def guesses(self) -> int:
        """How many an iteration improves together."""
        return 1

    def more_copies(self, problem: Problem) -> int:
        """Of the pixels, that an optimizer with a history keeps."""
        return 0

    def cost(self, problem: Problem) -> float:
        """The nominal seconds of one iteration."""
        return self.guesses() * problem.nominal_seconds(self.replays(problem))

    def run(self, observation: Observation, budget: Budget, seed: int) -> Reconstruction:
        if torch.is_inference_mode_enabled():
            raise InputError("An attack takes gradients, so it cannot run in inference_mode().")
        device = next(observation.model.parameters()).device
        with borrowed_torch_generator(derive_seed(seed, "matching"), device), torch.enable_grad():
            problem = in_time(self.problem(observation), self.cost, budget)
            passes, steps = (self.guesses() * n for n in problem.workload(self.replays(problem)))
            problem.footprint.check(problem.inputs.count, passes, steps, self.more_copies(problem))
            record = _Record()
            try:
                self._restart_all(problem, budget, seed, record)
            except KeyboardInterrupt:
                if record.current is None and record.best is None:
                    raise
                record.interrupted = True
                record.close()
            record.salvage()
            budget.report(1.0)
            return self._result(observation, problem, record)

    def _restart_all(self, problem: Problem, budget: Budget, seed: int, record: "_Record") -> None:
        iterations = self.iterations
        if iterations is None and budget.seconds is None:
            affordable = int(_NOMINAL_SECONDS / self.cost(problem))
            most = _MOST_SMOOTH_ITERATIONS if problem.is_smooth else _MOST_ITERATIONS
            iterations = min(max(affordable, _FEWEST_ITERATIONS), most)
        for restart in range(self.restarts + _SPARE_RESTARTS):
            # Preparing and judging a restart take about as long as two of its steps.
            spent = budget.elapsed() * (1 + 2 / max(record.steps, 1))
            is_late = budget.seconds is not None and spent >= budget.seconds
            if record.best is not None and (
                restart >= self.restarts or is_late or record.least <= self.tolerance
            ):
                return
            deadline = None
            if budget.seconds is not None:
                left = budget.seconds - budget.elapsed()
                deadline = budget.elapsed() + left / max(self.restarts - restart, 1)
            pace = Pace(budget, iterations, deadline)
            attack = self.after_nan(problem) if restart and record.best is None else self
            states = attack.search(problem, pace, torch_stream(seed, "start", restart))
            record.current = next(states)
            for record.current in states:
                pace.advance()
                record.steps += 1
                budget.report((restart + min(pace.progress, 1.0)) / self.restarts)
                # NaN fails this comparison too, and so ends the restart.
                is_due = pace.steps % _CHECK_EVERY == 0
                if pace.progress >= 1 or (is_due and not record.check() > self.tolerance):
                    break
            record.close()

    def _result(
        self, observation: Observation, problem: Problem, record: "_Record"
    ) -> Reconstruction:
        if record.best is None:
            raise RunError("Every restart ended in NaN. Does the loss overflow on random images?")
        guess, simulation = record.best.guess, record.best.simulation
        pixels, labels = guess.pixels.detach().clamp(0, 1).contiguous(), guess.targets.detach()
        has_errors = simulation.targets is Targets.OUTPUT_GRADIENTS
        if has_errors:
            pixels, labels = problem.examples_behind(pixels, labels)
            found = problem.labels_for(pixels, labels, record.least)
            labels = torch.full((len(pixels),), UNKNOWN_LABEL) if found is None else found
        elif problem.observation.labels is None and labels.is_floating_point():
            labels = labels.argmax(1) if problem.is_classifier else labels
        reasons = list(dict.fromkeys([*problem.approximations, *known_differences(observation)]))
        if simulation.route == "surrogate":
            reasons.append("One gradient stands for all the client's steps.")
        elif has_errors and not problem.has_one_error_each:
            reasons.append("One error stands for each example in all the gradients that it enters.")
        if has_errors and has_batch_outputs(problem.model(problem.sample), len(problem.sample)):
            reasons.append(
                "The search leaves out any loss on the model's outputs for a whole batch."
            )
        shortcuts = left_for_time(observation, problem.observation)
        reasons += shortcuts
        ignored = [
            *unused_tensors(observation, simulation.target, problem.why_unmatched),
            *unused_attachments(
                observation, simulation.statistics.target if simulation.statistics else ()
            ),
            *unmodelled_channel(
                observation, simulation.imitates_channel, simulation.replays_client
            ),
            *shortcuts,
        ]
        details = {
            "iterations": record.steps,
            "restarts": [value if math.isfinite(value) else None for value in record.mismatches],
            "interrupted": record.interrupted,
            "route": simulation.route,
            "channel_aware": self.channel_aware,
            "statistics": simulation.statistics is not None,
            "approximate": bool(reasons),
            "approximations": reasons,
            "ignored": ignored,
            **record.best.notes,
        }
        pixels, labels = _filled_up(observation, pixels, labels)
        name = ATTACKS.name_of(self)
        return Reconstruction(pixels.cpu(), labels.cpu(), name, record.least, details=details)


def _filled_up(observation: Observation, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Grey for each image that was not attempted, with labels as frequent as the others'."""
    assert isinstance(observation.inputs, ImageInput)
    count = observation.inputs.count
    pixels = torch.cat([pixels, pixels.new_full((count - len(pixels), *pixels.shape[1:]), 0.5)])
    granted = observation.labels
    return pixels, labels[torch.arange(count) % len(labels)] if granted is None else granted.clone()


@dataclass
class _Record:
    current: State | None = None
    best: State | None = None
    least: float = math.inf
    mismatches: list[float] = field(default_factory=list)
    steps: int = 0
    interrupted: bool = False
    _last_finite: tuple[float, State] | None = None
    _before_nan: list[tuple[float, State]] = field(default_factory=list)

    def check(self) -> float:
        """The running restart's mismatch. A copy of its guess is kept, in case NaN follows."""
        assert self.current is not None
        if math.isfinite(mismatch := self.current.mismatch()):
            self._last_finite = mismatch, replace(self.current, guess=self.current.guess.copy())
        return mismatch

    def salvage(self) -> None:
        """Take what a restart had reached before it ended in NaN, if that fits best."""
        for mismatch, state in self._before_nan:
            if mismatch < self.least:
                self.best, self.least = state, mismatch

    def close(self) -> None:
        """Count the running restart among the finished ones."""
        if self.current is not None:
            mismatch = self.current.mismatch()
            if mismatch < self.least:
                self.best, self.least = self.current, mismatch
            if not math.isfinite(mismatch) and self._last_finite is not None:
                self._before_nan.append(self._last_finite)
            self.current = self._last_finite = None
            self.mismatches.append(mismatch)


@torch.no_grad()
def reorder(
    problem: Problem,
    distance: Callable[[], float],
    rows: list[Tensor],
    generator: torch.Generator,
    tries: int,
) -> None:
    """Swap examples between steps or clients wherever that lowers `distance`.

    Args:
        problem: Granted labels are in the client's order already, and nothing is tried.
        distance: Of the guess as it stands.
        rows: All the tensors that hold a row for each example. They change in place.
        generator: Picks the pairs.
        tries: The most pairs to try.
    """
    places = groups(problem.observation)
    pairs = (places[:, None] < places).nonzero()
    if problem.observation.labels is not None or not len(pairs) or tries < 1:
        return
    least = distance()
    for pair in pairs[torch.randperm(len(pairs), generator=generator)[:tries]]:
        _swap(rows, pair)
        if (value := distance()) < least:
            least = value
        else:
            _swap(rows, pair)


def _swap(rows: list[Tensor], pair: Tensor) -> None:
    for tensor in rows:
        tensor[pair] = tensor[pair.flip(0)]
