"""What is known of the learnt errors. Unconstrained, they grow while the images fade."""

import torch
from torch import Tensor

from .guess import Guess
from .problem import Problem
from .simulation import Simulation

_SECOND_LABEL_DECAY = 0.2


class ErrorConstraints:
    """Keeps the errors of `guess` possible."""

    def __init__(self, problem: Problem, simulation: Simulation, guess: Guess) -> None:
        self._is_classifier = problem.is_classifier
        self._second_label_decay = 0.0 if problem.has_soft_labels else _SECOND_LABEL_DECAY
        self._means = _known_means(problem, simulation, guess)

    def enforce(self, errors: Tensor, progress: float) -> None:
        if self._is_classifier:
            # A prediction less a label has one negative entry, sums to 0, and is at most 2 long.
            # Others may be negative early on, so that a misread label can change.
            others = errors.clamp(max=0).scatter_(1, errors.argmin(1, keepdim=True), 0.0)
            errors.sub_(others, alpha=self._second_label_decay * progress)
            sizes = errors.abs()
            lengths = sizes.sum(1, keepdim=True).clamp(min=1e-30)
            errors.sub_(sizes * errors.sum(1, keepdim=True) / lengths)
            errors.div_((lengths / 2).clamp(min=1))
        for columns, mean in self._means:
            part = errors[:, columns]
            weights = part.abs() + 1e-3 * part.abs().mean() + 1e-30
            part.addcmul_(weights / weights.mean(0), mean - part.mean(0))


@torch.no_grad()
def _known_means(
    problem: Problem, simulation: Simulation, guess: Guess
) -> list[tuple[slice, Tensor]]:
    """The update of a head's bias is the mean error of its columns, times a constant.

    Such tensors are found by trial, which also rules out the optimizers that bend that rule.
    """
    if not (problem.is_reproducible and problem.distortion.exact) or simulation.route != "replay":
        return []
    # Two trials, since any tensor of one entry is some multiple of one mean.
    trials = [torch.randn_like(guess.targets) * guess.targets.abs().mean() for _ in range(2)]
    updates = [simulation(guess._replace(targets=errors))[0] for errors in trials]
    found, start = [], 0
    for width in problem.head_widths:
        columns, start = slice(start, start + width), start + width
        mean = torch.cat([errors[:, columns].mean(0) for errors in trials])
        for name in (name for name, t in simulation.target.items() if t.shape == (width,)):
            made = torch.cat([update[name] for update in updates])
            gain = (made @ mean) / (mean @ mean)
            if (made - gain * mean).norm() < 1e-3 * made.norm():
                found.append((columns, simulation.target[name] / gain))
                break
    return found
