"""How far one canary stands out of the noise, in its standard deviations.

For a Gaussian mechanism, that signal is one over the noise multiplier.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from .canaries import Trial

CONFIDENCE = 0.99
_SHARED_ERROR = 0.015
"""Allows for what repeats do not average out: seeded noise is the same in all of them."""
_LEVELS = np.linspace(-2.5, 2.5, 21)


@dataclass(frozen=True)
class Signal:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, repeats: np.ndarray) -> Self:
        """The length of the mean of `repeats`, less what their scatter adds to it."""
        count = len(repeats)
        rows = repeats.reshape(count, -1)
        mean = rows.mean(0)
        value = math.sqrt(max(mean @ mean - rows.var(0, ddof=1).sum() / count, 0))
        along = rows @ mean / (np.linalg.norm(mean) or 1)
        error = special.stdtrit(count - 1, (1 + CONFIDENCE) / 2) * along.std(ddof=1) / count**0.5
        error = math.hypot(error, _SHARED_ERROR * value)
        return cls(value, max(value - error, 0), value + error)

    @classmethod
    def strongest(cls, *signals: Self) -> Self:
        return cls(*map(max, zip(*((s.value, s.low, s.high) for s in signals), strict=True)))

    def exceeds(self, other: Self, factor: float) -> bool:
        return self.low > factor * other.high


def responses(trial: Trial) -> np.ndarray:
    """[t, s]: the signal that round s's canaries leave in what is new in round t's step.

    Momentum carries a canary and its noise on together, so nothing of it is new in later rounds.
    """
    steps, control = _normal_scores(trial)
    directions = trial.directions.reshape(len(steps), -1)
    shifts = (steps - control) @ directions.T / math.sqrt(2 * directions.shape[1])
    return np.tril(np.linalg.solve(_noise_factor(control), shifts))


def without_noise(trial: Trial) -> np.ndarray:
    """For each tensor, whether there was a round in which it had none."""
    return (np.ptp(trial.control, axis=2) == 0).any(0)


def repeats_noise(trial: Trial) -> bool:
    """Whether earlier rounds give away nearly all of some round's noise."""
    factor = _noise_factor(_normal_scores(trial)[1])
    return bool((factor.diagonal() < 0.05 * np.linalg.norm(factor, axis=1)).any())


def share_noise(one: Trial, other: Trial) -> bool:
    """Whether their first rounds have the same noise."""
    first, second = one.control[0].ravel(), other.control[0].ravel()
    return bool(first @ second > 0.99 * np.linalg.norm(first) * np.linalg.norm(second))


def _noise_factor(control: np.ndarray) -> np.ndarray:
    return np.linalg.cholesky(np.cov(control) + 1e-8 * np.eye(len(control)))


def _normal_scores(trial: Trial) -> tuple[np.ndarray, np.ndarray]:
    """Steps and control as [rounds, entries], on the scale where the control is standard normal.

    That undoes whatever a server optimizer does to each entry by itself, as Adam does at first.
    """
    both = np.stack([trial.steps, trial.control], axis=2)
    for pair in both.reshape(-1, *both.shape[2:]):
        knots, tie = np.unique(np.quantile(pair[1], special.ndtr(_LEVELS)), return_inverse=True)
        levels = np.bincount(tie, _LEVELS) / np.bincount(tie)
        spread = np.ptp(knots) / np.ptp(levels) if len(knots) > 1 else pair[1].std()
        beyond = pair - pair.clip(knots[0], knots[-1])
        pair[:] = np.interp(pair, knots, levels) + beyond / (spread if np.ptp(pair[1]) else 1)
    return both[:, :, 0].reshape(len(both), -1), both[:, :, 1].reshape(len(both), -1)
