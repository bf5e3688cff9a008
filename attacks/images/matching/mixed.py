"""Match the blends that a client trained on, with soft labels, and then take them apart.

A blend is `weight * own + (1 - weight) * partner`, and each example is the partner of one.
"""

from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from .labelling import groups
from .problem import Problem

_FAINTEST = 0.01
"""A partner's weight that can still be told from the error of a soft label."""
_RIDGE = 1e-3
"""Equal weights lose the difference between two partners."""
_MOST_OUT_OF_RANGE = 0.005


class MixedProblem(Problem):
    """Of an `informed` observation. A guess holds the blends."""

    has_soft_labels = True

    @cached_property
    def head(self) -> None:
        """Reading it takes one class for each example."""
        return None

    def examples_behind(self, pixels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        if not (self.is_classifier and self.has_one_error_each):
            return pixels, errors
        soft = self._outputs(pixels).softmax(1) - errors
        pixels, places = pixels.clone(), groups(self.observation)
        for group in places.unique():
            rows = places == group
            pixels[rows] = unblended(pixels[rows], soft[rows])
        return self.in_granted_order(pixels, errors)


def unblended(blends: Tensor, soft_labels: Tensor) -> Tensor:
    """One batch's images, or `blends` where the soft labels do not lead to possible ones."""
    # The size of an error can trade against its image's contrast, but their ratio holds.
    soft_labels = normalize(soft_labels.clamp(min=0), p=1)
    (firsts, seconds), (classes, _) = (part.T for part in soft_labels.topk(2))
    seconds = seconds / (firsts + seconds)
    if not (seconds > _FAINTEST).any():
        return blends
    other = float(seconds[seconds > seconds.max() / 2].mean())
    hard = one_hot(classes, soft_labels.shape[1]).to(blends)
    misfit = torch.cdist(soft_labels - (1 - other) * hard, other * hard, p=1) / other
    costs = misfit - _shared_edges(blends, other)
    partners = torch.from_numpy(linear_sum_assignment(costs.cpu())[1])
    identity = torch.eye(len(blends)).to(blends)
    mixing, rows = identity.lerp(identity[partners], other), blends.flatten(1)
    normal = mixing.T @ mixing + _RIDGE * identity
    images = torch.linalg.solve(normal, mixing.T @ rows + _RIDGE * rows).view_as(blends)
    is_possible = (images - images.clamp(0, 1)).abs().mean() < _MOST_OUT_OF_RANGE
    return images.clamp(0, 1) if is_possible else blends


def _shared_edges(blends: Tensor, other: float) -> Tensor:
    """Tells a partner from others of its class: a blend's edges show faintly in its partner's."""
    edges = normalize(torch.cat([blends.diff(dim=at).flatten(1) for at in (-1, -2)], 1), dim=1)
    expected = other * (1 - other) / (other**2 + (1 - other) ** 2)
    return (edges @ edges.T).fill_diagonal_(expected / 2)
