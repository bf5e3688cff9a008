"""Adam's directions, for searches that scale and combine them before they step."""

from collections.abc import Sequence

import torch
from torch import Tensor

EPSILON = 1e-20
"""In place of Adam's usual 1e-8, since a distance's gradient has no natural size."""
_BETAS = 0.9, 0.99


class AdamDirections:
    """The steps that `torch.optim.Adam` takes at a rate of 1, for tensors shaped as `likes`."""

    def __init__(self, likes: Sequence[Tensor]) -> None:
        self._steps = [torch.zeros_like(like) for like in likes]
        self._adam = torch.optim.Adam(self._steps, lr=1.0, betas=_BETAS, eps=EPSILON)

    def __call__(self, grads: Sequence[Tensor]) -> list[Tensor]:
        """They point downhill, and hold until the next call."""
        for step, grad in zip(self._steps, grads, strict=True):
            step.zero_().grad = grad
        self._adam.step()
        return self._steps

    def moments(self) -> list[Tensor]:
        return [own[key] for own in self._adam.state.values() for key in ("exp_avg", "exp_avg_sq")]
