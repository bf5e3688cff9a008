"""The size of each feature row, for rows that follow no convention, such as tf-idf."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..client.evidence import Evidence
from ..dense.model import Guess
from .mismatch import Mismatch

_ROUNDS = 8
_NUDGE = 0.01


@torch.no_grad()
def rough_factor(mismatch: Mismatch, evidence: Evidence, guess: Guess) -> float:
    """About how much larger the true rows are: the first layer's gradient grows with them."""
    made = mismatch.model.gradient(guess)
    names = [name for name in mismatch.model.entries if name in evidence.gradient]
    ours = sum(float(made[name].norm()) for name in names)
    seen = sum(float(evidence.gradient[name].norm()) for name in names)
    return seen / ours if ours and not evidence.scaled else 1.0


@torch.no_grad()
def resized(mismatch: Mismatch, hard: Guess, trials_done: Callable[[int], bool]) -> Guess:
    """`hard` with the sizes that suit it best, by Gauss-Newton: Adam is too rough to verify."""
    assert hard.mixing is not None

    def residual(logs: Tensor) -> Tensor:
        return mismatch.residual(replace(hard, mixing=logs.exp().diag()))

    logs = hard.mixing.diagonal().log()
    rest, identity = residual(logs), torch.eye(len(logs)).to(logs)
    for _ in range(_ROUNDS):
        changes = [residual(logs + nudge) - residual(logs - nudge) for nudge in _NUDGE * identity]
        jacobian = torch.stack(changes).double() / (2 * _NUDGE)
        gram = jacobian @ jacobian.T
        gram += 1e-10 * gram.trace() * identity
        step, _ = torch.linalg.solve_ex(gram, jacobian @ rest.double())
        moved = logs - step.clamp(-1, 1).to(logs)
        trial = residual(moved)
        gain = float(rest.norm() / trial.norm())
        if gain > 1:
            logs, rest = moved, trial
        if trials_done(2 * len(logs) + 1) or not gain > 1.2:
            break
    return replace(hard, mixing=logs.exp().diag())
