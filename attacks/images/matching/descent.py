"""The self-tuning search's steps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from ..head_reading import HeadReading
from .adam import AdamDirections
from .constraints import ErrorConstraints
from .guess import Guess, Targets, cosine_decay
from .labelling import groups
from .lbfgs import minimise
from .priors import (
    TYPICAL_ROUGHNESS,
    balancing_weight,
    balancing_weights,
    roughness,
    roughness_gradient,
)
from .problem import Problem
from .pyramid import PyramidAdam
from .search import State, reorder
from .simulation import Simulation
from .tracing import Function, traced

_ERROR_STEP = 0.03
"""As a fraction of an error's length."""
_FINE_ERROR_STEP = 0.01
"""Where predictions hardly vary, the errors start near the truth."""
_SURROGATE_STEP = 0.03


class Descent:
    """One guess and all that it takes to improve it.

    With `head`, the `targets` are its errors and stay as they are, and its features are matched.
    """

    def __init__(
        self,
        problem: Problem,
        simulation: Simulation,
        pixels: Tensor,
        targets: Tensor,
        head: HeadReading | None = None,
    ) -> None:
        self.problem, self.simulation = problem, simulation
        self.guess = simulation.start(pixels, targets)
        self._constraints = None
        moves_errors = simulation.targets is Targets.OUTPUT_GRADIENTS and head is None
        if moves_errors:
            self._constraints = ErrorConstraints(problem, simulation, self.guess)
            self._constraints.enforce(self.guess.targets, 0.0)
        self.state = State(
            self.guess, simulation, {"traced": False, "head_solved": head is not None}
        )
        self._is_free = True, moves_errors, simulation.route == "surrogate"
        pixels, targets, surrogate = self.guess
        others = AdamDirections([targets]), AdamDirections([surrogate])
        self._adams = self._pixel_steps(pixels), *others
        statistics = simulation.statistics.target if simulation.statistics else {}
        unmixers = {head.weight: head.unmixer()} if head else {}
        self._metric = problem.metric(simulation.target, statistics, unmixers)
        self._evaluate: Function = self._gradients
        self._steps = self._refresh_at = 0
        # Under known noise, the weight of a posterior: the balance alone would fit the noise.
        is_noisy = problem.distortion.noise and simulation.channel_aware
        self._posterior_weight = problem.inputs.shape[0] / TYPICAL_ROUGHNESS
        self._least_weight = self._posterior_weight if is_noisy else 0.0
        self._held_variances = self.guess.pixels.new_zeros(self._metric.blocks)

    def trace(self, generator: torch.Generator) -> None:
        other = self.guess.copy()
        other.pixels.copy_(self.problem.noise(generator, spread=0.2))
        other.surrogate.add_(0.1)
        if self.simulation.targets is Targets.OUTPUT_GRADIENTS:
            other.targets.copy_(0.9 * other.targets.roll(1, 0))
        settings = [self._held_variances, *self._metric.factors]
        found = traced(
            self._gradients, [*self.guess, *settings], [*other, *(2 * t for t in settings)]
        )
        self._evaluate = found or self._gradients
        self.state.notes["traced"] = found is not None

    def step(self, step_size: float, balance: float, progress: float) -> None:
        fit, on_targets, on_surrogate, _, *residuals = self._evaluation()
        pixels, _, surrogate = self.guess
        for_pixels, for_targets, for_surrogate = self._adams
        decay = cosine_decay(progress)
        prior = self._prior(pixels)
        # Top-k leaves an image so few entries that it needs the whole batch's weight.
        balancing = balancing_weight if self.problem.distortion.keeps_largest else balancing_weights
        weight = balancing(fit, prior, balance).clamp(min=self._least_weight * progress)
        direction = for_pixels.direction(fit.addcmul(prior, weight), coarse=1 - progress)
        pixels.add_(direction, alpha=step_size * decay).clamp_(0, 1)
        if self._constraints is not None:
            self._move_errors(for_targets([on_targets])[0], decay)
            self._constraints.enforce(self.guess.targets, progress)
        if self.simulation.route == "surrogate":
            surrogate.add_(for_surrogate([on_surrogate])[0], alpha=_SURROGATE_STEP * decay)
        self._adapt_metric(residuals)

    def polish(self, balance: float, is_late: Callable[[], bool]) -> Iterator[None]:
        """L-BFGS, with the noise and the prior's weight held at their present estimates."""
        pixels = self.guess.pixels
        fit, _, _, _, *residuals = self._evaluation()
        if not self._held_variances.any():
            self._held_variances = self._metric.weigh(residuals, self._metric.factors)[1]
        balanced = float(balancing_weight(fit, roughness_gradient(pixels), balance))
        weight = min(balanced, self._posterior_weight)

        def objective() -> tuple[Tensor, list[Tensor]]:
            *grads, value = self._evaluation()[:4]
            if weight:
                value = value + weight * roughness(pixels)
                grads[0] = grads[0].add(roughness_gradient(pixels), alpha=weight)
            return value, list(compress(grads, self._is_free))

        return minimise(objective, list(compress(self.guess, self._is_free)), is_late)

    def reorder(self, generator: torch.Generator, tries: int) -> None:
        if self.simulation.route == "surrogate" or not groups(self.problem.observation).any():
            return
        rows = [self.guess.pixels, self.guess.targets]
        rows += self._adams[0].levels.moments() + self._adams[1].moments()
        exact = None
        if self._constraints and self.problem.is_classifier and self.problem.replays_errors:
            # Learnt errors fit any order about equally well. The client's own predictions do not.
            route, aware = self.simulation.route, self.simulation.channel_aware
            exact = Simulation(self.problem, route, Targets.LABELS, channel_aware=aware)

        def distance() -> float:
            if exact is not None:
                labelled = self.guess._replace(targets=self.guess.targets.argmin(1))
                return State(labelled, exact).mismatch()
            return self._metric.distance(self._metric.residuals(*self.simulation(self.guess)))

        reorder(self.problem, distance, rows, generator, tries)

    @torch.no_grad()
    def relabel(self, generator: torch.Generator, tries: int) -> None:
        """Give an example another class wherever that fits better."""
        labels, classes = self.guess.targets, self.problem.classes
        is_replayed = self.simulation.route == "replay" and self.problem.has_hidden_labels
        if self.simulation.targets is not Targets.LABELS or not is_replayed:
            return
        least = self.state.mismatch()
        for at in torch.randperm(len(labels), generator=generator)[: tries // classes].tolist():
            best = first = int(labels[at])
            for other in (other for other in range(classes) if other != first):
                labels[at] = other
                if (value := self.state.mismatch()) < least:
                    least, best = value, other
            labels[at] = best

    def _pixel_steps(self, pixels: Tensor) -> PyramidAdam:
        return PyramidAdam(pixels)

    def _prior(self, pixels: Tensor) -> Tensor:
        return roughness_gradient(pixels)

    def _move_errors(self, direction: Tensor, decay: float) -> None:
        # A trained model's errors span orders of magnitude, so each steps by its own size.
        errors = self.guess.targets
        sizes = errors.norm(dim=1, keepdim=True)
        step = _FINE_ERROR_STEP if self.problem.has_constant_predictions else _ERROR_STEP
        rate = (
            self.problem.error_step_factor * step * decay * min(1.0, (10 / errors.shape[1]) ** 0.5)
        )
        errors.addcmul_(direction, sizes + 0.01 * sizes.mean(), value=rate)

    def _adapt_metric(self, residuals: Sequence[Tensor]) -> None:
        if self._refresh_at - self._steps <= 20 and (self._refresh_at - self._steps) % 4 == 0:
            self._metric.observe(residuals)
        if self._steps == self._refresh_at:
            self._metric.refresh()
            self._refresh_at += max(20, self._steps // 4)
        self._steps += 1

    def _evaluation(self) -> Sequence[Tensor]:
        return self._evaluate(*self.guess, self._held_variances, *self._metric.factors)

    def _gradients(self, *tensors: Tensor) -> list[Tensor]:
        """The gradient by each part of the guess, the weighted squares, and then the residuals."""
        guess = Guess(*(tensor.detach() for tensor in tensors[:3]))
        held, *factors = tensors[3:]
        free = [part.requires_grad_() for part in compress(guess, self._is_free)]
        with torch.enable_grad():
            residuals = self._metric.residuals(*self.simulation(guess))
            squares, variances, whitened = self._metric.weigh(residuals, factors)
            variances = held.where(held > 0, variances)
            live = [at for at, residual in enumerate(residuals) if residual.requires_grad]
            cotangents = [whitened[at] / variances[at] for at in live]
            moved = [residuals[at] for at in live]
            found = iter(torch.autograd.grad(moved, free, cotangents, materialize_grads=True))
        grads = [next(found) if is_free else held.new_zeros(()) for is_free in self._is_free]
        value = (squares / variances).sum() / 2
        return [*grads, value, *(residual.detach() for residual in residuals)]
