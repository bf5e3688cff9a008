"""The size of each feature row, for rows that follow no convention, such as tf-idf."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..client.evidence import Evidence
from ..dense.model import Guess
from .mismatch import Mismatch

_ROUNDS = 8


@torch.no_grad()
def rough_factor(mismatch: Mismatch, evidence: Evidence, guess: Guess) -> float:
    """About how much larger the true rows are: the first layer's gradient grows with them."""
    made = mismatch.model.gradient(guess)
    names = [name for name in mismatch.model.entries if name in evidence.gradient]
    ours = sum(float(made[name].norm()) for name in names)
    seen = sum(float(evidence.gradient[name].norm()) for name in names)
    return seen / ours if ours and not evidence.scaled else 1.0


@torch.no_grad()
def resized(mismatch: Mismatch, hard: Guess, round_done: Callable[[], bool]) -> Guess:
    """`hard` with the sizes that suit it best, by Gauss-Newton: Adam is too rough to verify."""

    def sized(logs: Tensor) -> Guess:
        return replace(hard, mixing=logs.exp().diag())

    for _ in range(_ROUNDS):
        assert hard.mixing is not None
        moved = sized(mismatch.newton(sized, hard.mixing.diagonal().log()))
        gain = float(mismatch(hard) / mismatch(moved))
        hard = moved if gain > 1 else hard
        if round_done() or not gain > 1.4:
            break
    return hard
