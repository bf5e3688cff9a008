"""The published attacks, as baselines, and where they differ from their papers.

Each has its paper's distance and optimizer, but is not a reproduction. Do not quote its score as
that paper's. "Published" below means the authors' code, and for `see-through` that of the library
breaching.

**All five** differ in these ways:

- They start from grey with noise of standard deviation 0.05. The published ones start from N(0, 1)
  in the model's input.
- They run for `iterations`, or for the time budget. The published ones run a fixed number of
  iterations, up to tens of thousands.
- They take any loss, and send their guess through the known channel. For a message of signs, they
  match the mean magnitude and penalise wrong signs. The published ones assume cross-entropy and the
  raw update.
- They read labels as every attack here does, and optimise the errors at the outputs where they
  cannot. `dlg` reads none. The published ones read labels by their own rules, or are given them.

**`dlg` and `idlg`** use a backtracking line search, count one step as an iteration, and divide the
distance by the update's squared norm. The published ones use torch's L-BFGS with no line search,
and up to 20 of its steps in an iteration.

**`inverting-gradients`, `see-through` and `sme`** keep the gradient of total variation at half the
length of the distance's, unless you give a weight. That weight and the step of 0.05 are in pixel
values. The published ones have a fixed weight and a step size on normalised inputs.

**`inverting-gradients`** swaps examples between local steps where that fits better, unless the
labels are granted. In the published one they stay in their steps.

**`see-through`** lacks the published L2 prior on the image, the 50 steps of warm-up and the noise
added at each step, and clamps pixels to [0, 1]. It takes the plain mean of a group of 2 and returns
the member that fits best, where the published one aligns the group's images before taking their
mean. Its distance and its statistics' error are relative to their targets, and the group's pull is
a share of the distance's gradient. The published weights are fixed.

**`sme`** starts its surrogate point at the mean of the steps' points, moves that point's logit at
rate 0.02, and decays its step sizes along a cosine. The published one starts halfway, clamps the
point to the line, moves it at rate 0.001, and lowers its step sizes tenfold three times.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from harness.core.errors import InputError

from ...attack import ATTACKS
from .adam import EPSILON
from .guess import Guess, Targets, cosine_decay
from .lbfgs import HISTORY_COPIES, minimise
from .priors import balancing_weight, total_variation
from .problem import Problem
from .search import Matching, Pace, State, reorder
from .simulation import Route, Simulation, cosine_distance, squared_distance

_BALANCE = 0.5
_REORDER_AT = (0.1, 0.3, 0.6)
_SIDE_STEP = 0.02
"""For what is optimised beside the pixels."""


def _targets(problem: Problem) -> Targets:
    return Targets.OUTPUT_GRADIENTS if problem.labels is None else Targets.LABELS


def _start(problem: Problem, simulation: Simulation, generator: torch.Generator) -> Guess:
    pixels = problem.noise(generator)
    labels = problem.labels
    targets = problem.starting_errors(pixels, generator) if labels is None else labels
    return simulation.start(pixels, targets)


def _free_parts(guess: Guess, simulation: Simulation) -> list[Tensor]:
    is_free = True, simulation.targets is Targets.OUTPUT_GRADIENTS, simulation.route == "surrogate"
    return [part.requires_grad_() for part, free in zip(guess, is_free, strict=True) if free]


def _reorder(problem: Problem, state: State, generator: torch.Generator, pace: Pace) -> None:
    if state.simulation.route == "replay":
        rows = [state.guess.pixels, state.guess.targets]
        reorder(problem, state.mismatch, rows, generator, tries=pace.steps // 3)


@ATTACKS.register("idlg")
class IDLG(Matching):
    """Match images by Euclidean distance and L-BFGS, with labels read from the last layer.

    It suits one image through a smooth network. It fails on batches, and on ReLU and max pooling,
    whose jumps stall its line search. It is not a reproduction of its paper: among other
    differences it starts from grey, and an iteration is one L-BFGS step with a backtracking line
    search.

    Args:
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.

    Zhao, Mopuri and Bilen, "iDLG: Improved Deep Leakage from Gradients", 2020.
    """

    reads_labels: ClassVar[bool] = True

    def more_copies(self, problem: Problem) -> int:
        return HISTORY_COPIES

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        is_granted = problem.observation.labels is not None
        is_soft = not (self.reads_labels or is_granted) and problem.is_classifier
        # Soft labels are no class numbers, which a plug-in that reads the targets expects.
        is_soft &= problem.replays_errors or not problem.replays_labels
        targets = Targets.LABELS if is_soft else _targets(problem)
        simulation = Simulation(problem, "replay", targets, channel_aware=self.channel_aware)
        logits = []
        if is_soft:
            pixels = problem.noise(generator)
            logits.append(torch.randn(len(pixels), problem.classes, generator=generator).to(pixels))
            guess = simulation.start(pixels, logits[0].softmax(1))
        else:
            guess = _start(problem, simulation, generator)
        state = State(guess, simulation)
        yield state
        free = _free_parts(guess, simulation) + [part.requires_grad_() for part in logits]

        def distance() -> tuple[Tensor, Sequence[Tensor]]:
            now = guess._replace(targets=logits[0].softmax(1)) if is_soft else guess
            value = squared_distance(simulation(now)[0], simulation.target)
            return value.detach(), torch.autograd.grad(value, free, materialize_grads=True)

        for _ in minimise(distance, free, pace.is_late):
            if is_soft:
                guess.targets.copy_(logits[0].detach().softmax(1))
            yield state


@ATTACKS.register("dlg")
class DLG(IDLG):
    """Match images and soft labels together, by Euclidean distance and L-BFGS.

    This is the first published attack of its kind. It is `idlg` without the reading of labels, and
    has the same weaknesses. Like that one, it is not a reproduction of its paper.

    Args:
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.

    Zhu, Liu and Han, "Deep Leakage from Gradients", 2019.
    """

    reads_labels = False


@ATTACKS.register("inverting-gradients")
class InvertingGradients(Matching):
    """Match images by cosine distance, with a total variation prior that prefers smooth ones.

    Adam follows the sign of the gradient, and pixels stay in [0, 1]. A cosine ignores the update's
    length, so rescaling the update does not hinder it. It is weak on repeated labels, and on
    batches through trained models. It is not a reproduction of its paper: among other differences
    it starts from grey and weighs its prior by a rule.

    Args:
        step_size: Adam's step, in pixel values. It falls tenfold at 3/8, 5/8 and 7/8 of the work.
        total_variation: The prior's weight. By default its gradient is kept at half the length of
            the distance's.
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.

    Geiping, Bauermeister, Dröge and Moeller, "Inverting Gradients", 2020.
    """

    step_size: PositiveFloat = 0.05
    total_variation: NonNegativeFloat | None = None

    _route: ClassVar[Route] = "replay"
    _is_signed: ClassVar[bool] = True

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        simulation = Simulation(
            problem,
            self._route,
            _targets(problem),
            channel_aware=self.channel_aware,
            statistics=self._statistics(),
        )
        group = [
            State(_start(problem, simulation, generator), simulation) for _ in range(self.guesses())
        ]
        yield group[0]
        parts = [_free_parts(state.guess, simulation) for state in group]
        groups = [free[0] for free in parts], [part for free in parts for part in free[1:]]
        adam = torch.optim.Adam([{"params": params} for params in groups], eps=EPSILON)
        reorderings = list(_REORDER_AT)
        while True:
            if reorderings and pace.progress >= reorderings[0]:
                del reorderings[0]
                for state in group:
                    _reorder(problem, state, generator, pace)
            distances = [self._distance(state) for state in group]
            for distance, free in zip(distances, parts, strict=True):
                fit, *others = torch.autograd.grad(distance, free, materialize_grads=True)
                total = fit + self._prior_gradient(free[0], fit, group)
                grads = total.sign() if self._is_signed else total, *others
                for part, grad in zip(free, grads, strict=True):
                    part.grad = grad
            for settings, rate in zip(adam.param_groups, (self.step_size, _SIDE_STEP), strict=True):
                settings["lr"] = rate * self._decay(pace.progress)
            adam.step()
            for pixels in groups[0]:
                pixels.detach().clamp_(0, 1)
            yield group[int(torch.stack(distances).nan_to_num(torch.inf).argmin())]

    def replays(self, problem: Problem) -> bool:
        return self._route == "replay"

    def _statistics(self) -> Literal["none", "running"]:
        return "none"

    def _distance(self, state: State) -> Tensor:
        return cosine_distance(state.simulation(state.guess)[0], state.simulation.target)

    def _prior_gradient(self, pixels: Tensor, fit: Tensor, group: list[State]) -> Tensor:
        (prior,) = torch.autograd.grad(total_variation(pixels), pixels)
        if self.total_variation is None:
            return balancing_weight(fit, prior, _BALANCE) * prior
        return self.total_variation * prior

    def _decay(self, progress: float) -> float:
        return 0.1 ** sum(progress >= eighths / 8 for eighths in (3, 5, 7))


@ATTACKS.register("sme")
class SurrogateModel(InvertingGradients):
    """Match many local steps by one gradient, at a learnt point between their start and their end.

    Its cost does not grow with the client's epochs. It weakens under large learning rates, which
    bend the client's path, and it refuses a message that is one gradient. It is not a reproduction
    of its paper: among other differences its point starts and moves otherwise.

    Args:
        step_size: Adam's first step, in pixel values. It decays along a cosine.
        total_variation: The weight of the prior that prefers smooth images. By default its gradient
            is kept at half the length of the distance's.
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.

    Zhu, Yao and Blaschko, "Surrogate Model Extension", 2023.
    """

    _route = "surrogate"
    _is_signed = False

    def search(self, problem: Problem, pace: Pace, generator: torch.Generator) -> Iterator[State]:
        if problem.observation.training is None:
            raise InputError("sme stands for a client's local steps, and this is one gradient.")
        return super().search(problem, pace, generator)

    def _decay(self, progress: float) -> float:
        return cosine_decay(progress)


@ATTACKS.register("see-through")
class SeeThrough(InvertingGradients):
    """Match images tensor by tensor, and also match the model's BatchNorm statistics.

    Several guesses are optimised together, and each is pulled towards their mean. The statistics
    are the granted ones for a layer in train mode, and the running ones in eval mode. Those of an
    untrained model mislead it, so set `batch_norm=0` there. It is not a reproduction of its paper:
    it has no L2 prior, no warm-up and no noise in its steps, and does not align the guesses before
    their mean.

    Args:
        batch_norm: The weight of the statistics' relative error.
        group: How many guesses are optimised together. The one that fits best is returned.
        consistency: The pull of each towards their mean, as a fraction of the distance's gradient.
        step_size: Adam's first step, in pixel values. It decays along a cosine.
        total_variation: The weight of the prior that prefers smooth images. By default its gradient
            is kept at half the length of the distance's.
        iterations: The steps of each restart. By default they fill the time budget. Without one
            there are 200 to 1,000 by the size of the problem, or up to 2,400 for a smooth network.
        restarts: How many independent searches share the time. The best fit is returned.
        tolerance: The search stops once the mismatch is this low.
        channel_aware: False gives the naive search, which takes what arrived for the raw update.
            Labels are still read through the defences and the compressor.

    Yin et al., "See through Gradients: Image Batch Recovery via GradInversion", 2021.
    """

    batch_norm: NonNegativeFloat = 0.1
    group: PositiveInt = 2
    consistency: NonNegativeFloat = 0.1

    _is_signed = False

    def guesses(self) -> int:
        return self.group

    def _statistics(self) -> Literal["none", "running"]:
        return "running" if self.batch_norm else "none"

    def _distance(self, state: State) -> Tensor:
        simulation = state.simulation
        update, missed = simulation(state.guess)
        distance = _summed_norms([update[n] - t for n, t in simulation.target.items()])
        distance = distance / _summed_norms(list(simulation.target.values()))
        if simulation.statistics is None:
            return distance
        size = _summed_norms(list(simulation.statistics.target.values()))
        return distance + self.batch_norm * _summed_norms(list(missed.values())) / size

    def _prior_gradient(self, pixels: Tensor, fit: Tensor, group: list[State]) -> Tensor:
        away = pixels.detach() - torch.stack([s.guess.pixels.detach() for s in group]).mean(0)
        pull = balancing_weight(fit, away, self.consistency) * away
        return super()._prior_gradient(pixels, fit, group) + pull

    def _decay(self, progress: float) -> float:
        return cosine_decay(progress)


def _summed_norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.norm() for tensor in tensors]).sum()
