"""Unmix vectors that are never negative and often zero, such as features after a ReLU.

Each coordinate of the mixtures is a point in a cone, whose faces are where one source is zero. The
narrowest cone around the points is that one (Craig, "Minimum-volume transforms for remotely sensed
data", 1994).
"""

import torch
from torch import Tensor

_PENALTIES = (1e1, 1e2, 1e3, 1e4, 1e5, 1e6)
_NEWTON_STEPS = 25


def unmixing(mixtures: Tensor, noise: float) -> Tensor:
    """A matrix whose product with `mixtures` is the sources, a row each, at arbitrary scales.

    The rows of `mixtures` are orthogonal, and `noise` is each entry's standard deviation. The
    start is random, and the result may be wrong.
    """
    sizes = mixtures.square().mean(1).sqrt()
    rows = _narrowest_cone(mixtures.T / sizes).T / sizes
    # Noise pushes the faces outwards. Each goes back to the middle of the points that are on it.
    for sigmas in (8, 4, 3, 3):
        is_zero = rows @ mixtures < sigmas * noise * rows.norm(dim=1, keepdim=True)
        fitted = torch.linalg.svd(is_zero[:, :, None] * mixtures.T, full_matrices=False).Vh[:, -1]
        rows = fitted * (fitted * rows).sum(1, keepdim=True).sign()
    return rows


def _narrowest_cone(points: Tensor) -> Tensor:
    # Every column starts near the mean of the sources, and so is mostly positive.
    mixing = points.mean(0)[:, None] + 0.1 * torch.randn(2 * points.shape[1:]).to(points)
    for penalty in _PENALTIES:
        for _ in range(_NEWTON_STEPS):
            if (better := _newton_step(points, mixing, penalty)) is None:
                break
            mixing = better
    return mixing


def _cost(points: Tensor, mixing: Tensor, penalty: float) -> float:
    sources = points @ mixing
    outside = sources.clamp(max=0).square()
    return float((sources + penalty / 2 * outside).mean(0).sum() - mixing.slogdet().logabsdet)


def _newton_step(points: Tensor, mixing: Tensor, penalty: float) -> Tensor | None:
    """A step relative to `mixing`, where the volume's curvature is about 1. None at a minimum."""
    sources, identity = points @ mixing, torch.eye(len(mixing)).to(points)
    gradient = sources.T @ (1 + penalty * sources.clamp(max=0)) / len(points) - identity
    outside = (sources < 0).T[:, None, :] * sources.T
    curvatures = penalty * outside @ sources / len(points) + identity
    step = -torch.linalg.solve(curvatures, gradient.T).T
    expected, cost = float((step * gradient).sum()), _cost(points, mixing, penalty)
    for halvings in range(20 if expected < -1e-6 else 0):
        moved = mixing + mixing @ step / 2**halvings
        if _cost(points, moved, penalty) < cost + 0.1 * expected / 2**halvings:
            return moved
    return None
