"""From a guess to its residual: what it would have sent, less what arrived."""

import math
from typing import Literal

import torch
from torch import Tensor

from harness.channel.defences import TRAINING_STAGES
from harness.modalities.images.examples import ImageExamples
from meta import Params

from ...replay import BareReplay, Replay
from ...stand_in import norm, undone
from ...steps import surrogate_point
from ..errors import linear_loss
from .guess import Guess, Targets
from .problem import Problem
from .signs import RoundedKinks, as_signs, as_steps, shows_signs, with_derivative_of
from .statistics import Statistics
from .working_model import accepts_channels_last

Route = Literal["replay", "surrogate"]
"""`replay` repeats the client's steps. `surrogate` takes one gradient part of the way along the
observed update (SME)."""


class Simulation:
    """Differentiable residuals, by tensor name.

    Args:
        problem: What was observed.
        route: See `Route`.
        targets: What a guess holds for each example.
        channel_aware: False compares the raw update with what arrived.
        statistics: Which BatchNorm statistics to compare too.
        lean: May leave out tensors that cost much and tell little.
        straight_through: Signs and adaptive steps take the derivative of the gradient behind them.

    Attributes:
        replays_client: Whether it runs the client's algorithm and the defences within its steps.
    """

    def __init__(
        self,
        problem: Problem,
        route: Route,
        targets: Targets,
        *,
        channel_aware: bool = True,
        statistics: Literal["none", "granted", "running"] = "none",
        lean: bool = False,
        straight_through: bool = False,
    ) -> None:
        seen = problem.observation
        self.route, self.targets, self._inputs = route, targets, problem.inputs
        # Later steps, a joint norm and a defence's own code may each depend on every tensor.
        hooks = "stand_in", "decode_update", *TRAINING_STAGES
        is_joint = problem.distortion.scaled or undone(seen) is not seen
        is_joint |= any(defence.overrides(*hooks) for defence in seen.channel.defences)
        model = problem.working_model(lean and problem.has_independent_tensors and not is_joint)
        self.layout = torch.contiguous_format
        # A plug-in's code may `view` tensors, which needs the client's own layout.
        if not problem.runs_plug_ins and accepts_channels_last(model, problem.sample):
            self.layout = torch.channels_last
            model.to(memory_format=self.layout)
        self.target = {
            name: torch.empty_like(weight).copy_(seen.update[name])
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        self.statistics = None
        if statistics != "none":
            watcher = Statistics(seen, model, running=statistics == "running")
            self.statistics = watcher if watcher.target else None
        takes_errors = targets is Targets.OUTPUT_GRADIENTS
        self.replays_client = route == "replay" and (
            problem.replays_errors if takes_errors else problem.replays_labels
        )
        replay = Replay if self.replays_client else BareReplay
        self._replay = replay(seen, model=model, loss_fn=linear_loss if takes_errors else None)
        self.channel_aware = channel_aware
        self._guesses_errors = takes_errors and problem.labels is None
        self._takes_signs = straight_through and channel_aware and shows_signs(seen)
        self._borrows_derivative = self._takes_signs or (straight_through and problem.is_adaptive)
        has_clients = route == "replay" and not self._borrows_derivative
        # Each client of a sum has its own channel, and one gradient for all has no clients.
        self.imitates_channel = channel_aware and (has_clients or seen.clients is None)
        along = max(surrogate_point(problem.steps), 0.005)  # Its logit must be finite.
        self._midway = math.log(along / (1 - along))
        rate = seen.training.optimizer.learning_rate if seen.training else 1.0
        self._total_rate = rate * problem.steps
        self._is_adaptive = problem.is_adaptive

    def start(self, pixels: Tensor, targets: Tensor) -> Guess:
        """A guess whose update has about the observed size, wherever that size is free."""
        pixels = pixels.contiguous(memory_format=self.layout)
        guess = Guess(pixels, targets.clone(), pixels.new_zeros(2))
        guess.surrogate[0] = self._midway
        if self._guesses_errors:
            self._aim_errors(guess)
        if self.route == "surrogate":
            with torch.no_grad():
                made = self._midway_gradient(self._examples(guess), guess)
            guess.surrogate[1] = (norm(self.target) / norm(made).clamp(min=1e-30)).log()
        return guess

    def __call__(self, guess: Guess) -> tuple[Params, Params]:
        """The update as it would have arrived, and the residuals of the BatchNorm statistics."""
        if self.statistics is None:
            return self._received(guess), {}
        self.statistics.forget()
        update = self._received(guess)
        wanted = self.statistics.target
        return update, {n: value - wanted[n] for n, value in self.statistics.take().items()}

    @torch.enable_grad()
    def _aim_errors(self, guess: Guess) -> None:
        """Turn random errors towards the update, and give them about its size.

        With one output, an error of the wrong sign sends the opposite update, and no small step
        leads from there to the right one.
        """
        errors = guess.targets
        shared = errors.new_zeros(1, errors.shape[1], requires_grad=True)
        made = self._replay.gradient(self._examples(guess._replace(targets=shared + 0 * errors)))
        overlap = torch.stack([(made[name] * t).sum() for name, t in self.target.items()]).sum()
        (towards,) = torch.autograd.grad(overlap, shared, materialize_grads=True)
        with torch.no_grad():
            errors.sub_(errors.mean(0)).add_(towards / towards.norm().clamp(min=1e-30))
            if self.route == "surrogate":
                size = norm(self._replay.gradient(self._examples(guess))) * self._total_rate
            else:
                size = norm(self._unsent(self._examples(guess), guess))
            errors.mul_(norm(self.target) / size.clamp(min=1e-30) / 2)

    def _examples(self, guess: Guess) -> ImageExamples:
        return ImageExamples(guess.pixels, guess.targets, self._inputs)

    def _received(self, guess: Guess) -> Params:
        examples = self._examples(guess)
        if self._borrows_derivative:
            return self._straight_through(examples, guess)
        if self.route == "replay" and self.imitates_channel:
            return self._replay(examples)
        update = self._unsent(examples, guess)
        return self._replay.channel(update) if self.imitates_channel else update

    def _straight_through(self, examples: ImageExamples, guess: Guess) -> Params:
        """The client's own result, with the derivative of the gradient behind it."""
        lender = None
        if torch.is_grad_enabled():
            with RoundedKinks():
                behind = self._midway_gradient if self._is_adaptive else self._unsent
                lender = behind(examples, guess)
            if self.statistics is not None:
                self.statistics.forget()  # The client made no such pass.
        # Only the statistics need the steps' own derivative.
        with torch.set_grad_enabled(lender is not None and self.statistics is not None):
            update = self._unsent(examples, guess)
        if self._takes_signs:
            update = as_signs(update, self.target)
        elif self.route == "surrogate":
            update = as_steps(update, self.target)
        update = update if lender is None else with_derivative_of(update, lender)
        is_sent = self.imitates_channel and not self._takes_signs
        return self._replay.channel(update) if is_sent else update

    def _unsent(self, examples: ImageExamples, guess: Guess) -> Params:
        if self.route == "replay":
            return self._replay.unsent(examples)
        gradient = self._midway_gradient(examples, guess)
        if not self._is_adaptive:
            return {name: guess.surrogate[1].exp() * grad for name, grad in gradient.items()}
        # An adaptive optimizer gives every tensor about the same step, whatever its gradient.
        return {
            name: grad * (self.target[name].norm() / grad.norm().clamp(min=1e-30))
            for name, grad in gradient.items()
        }

    def _midway_gradient(self, examples: ImageExamples, guess: Guess) -> Params:
        along = guess.surrogate[0].sigmoid()
        return self._replay.gradient(examples, {n: along * t for n, t in self.target.items()})


def cosine_distance(update: Params, target: Params) -> Tensor:
    """One less the cosine, as a sum of squares: the plain form cancels near a match."""
    own, wanted = norm(update).clamp(min=1e-30), norm(target)
    parts = [(update[name] / own - t / wanted).square().sum() for name, t in target.items()]
    return torch.stack(parts).sum() / 2


def squared_distance(update: Params, target: Params) -> Tensor:
    """As a fraction of the target's squared norm."""
    scale = norm(target)
    return torch.stack([((update[n] - t) / scale).square().sum() for n, t in target.items()]).sum()
