"""Why an attack failed: the message hid the data, or the search did not find what it holds.

This is the scorer's side, since it replays the true examples.
"""

import math
from dataclasses import replace

import torch

from harness.channel.messages import joined
from harness.channel.payload import fingerprint
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.examples import Examples
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from meta import Params

from .replay import Replay, without_randomness
from .stand_in import norm, undone

FAR_BETTER = math.sqrt(2)
"""At this ratio of residuals, the truth leaves half the squared error that a guess does."""
_SURE_NATS = 20
_ROUNDING = 1e-3
_UNEXPLAINED = 0.5


class Explanation:
    """Sets a guess beside the true examples, as two accounts of one message."""

    def __init__(self, observation: Observation, truth: Examples) -> None:
        self._observation = observation = undone(observation)
        self._device = next(observation.model.parameters()).device
        self._model = without_randomness(copy_model(observation.model))
        self._truth = truth.to(self._device)
        self._of_truth = self._residuals(observation, self._truth)

    def truth_advantage(self, guess: Examples | None) -> float:
        """How many times nearer to the message the truth comes than `guess`, or than no data.

        It is the largest ratio of residuals over the tensors, since noise in one tensor does not
        hide what another holds. A tensor that is too small to tell luck from a fit is left out.
        """
        update = self._observation.update
        of_guess = update if guess is None else self._residuals(self._observation, guess)
        replayed = {name: arrived + self._of_truth[name] for name, arrived in update.items()}
        typical = float(norm(replayed)) / math.sqrt(sum(t.numel() for t in update.values()))
        ratios = [1.0]
        for name, arrived in update.items():
            floor = _ROUNDING * typical * math.sqrt(arrived.numel())
            nothing, own, true = (
                float(norm({name: t[name]})) for t in (update, of_guess, self._of_truth)
            )
            ratio = min(nothing, own) / max(true, floor, 1e-30)
            # Under Gaussian residuals of unknown variance, this is the log-likelihood ratio.
            if ratio > 1 and arrived.numel() * math.log(ratio) > _SURE_NATS:
                ratios.append(ratio)
        return max(ratios)

    @torch.no_grad()
    def is_modelled(self) -> bool:
        """Whether the truth replays to the message, but for the noise that the channel adds."""
        seen = self._observation
        if seen.training is not None and seen.training.rule.distortion().noise:
            return True
        missed = float(norm(self._of_truth))
        allowed = _UNEXPLAINED * float(norm(seen.update))
        if missed <= allowed:
            return True
        with borrowed_torch_generator(0, self._device):
            unsent = Replay(seen, model=self._model).unsent(self._truth)
        origin = fingerprint(trainable_parameters(seen.model))
        sent = (
            seen.channel.send(joined(unsent, seen.extras), origin=origin, seed=seed)[0]
            for seed in (0, 1)
        )
        one, other = (replace(seen, payload=payload) for payload in sent)
        # What two draws have in common is no noise, but a stand-in's error.
        by_draws = norm({name: t - other.update[name] for name, t in one.update.items()})
        by_channel = min(float(norm(self._residuals(one, self._truth))), float(by_draws))
        return missed <= math.hypot(FAR_BETTER * by_channel, allowed)

    @torch.no_grad()
    def _residuals(self, seen: Observation, examples: Examples) -> Params:
        with borrowed_torch_generator(0, self._device):
            made = Replay(seen, model=self._model)(examples.to(self._device))
        return {name: made[name] - arrived for name, arrived in seen.update.items()}
