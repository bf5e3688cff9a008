"""What photographs have in common, and how strongly to ask for it."""

import torch
from torch import Tensor

_CHROMA = 3.0
"""Colour varies about this much less than brightness does, from one pixel to the next."""
_ROUNDING = 0.01
"""Below this step between neighbours, the penalty is quadratic."""
_OPPONENTS = torch.nn.functional.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
"""Brightness, orange against blue, and magenta against green."""
_COLOUR_PRECISIONS = 0.0, 5.0, 40.0
"""Photographs vary far less along the last of those."""
_OWN_TINT = 0.7
TYPICAL_ROUGHNESS = 0.19
"""The mean of `roughness` for each pixel of CIFAR-10's training images."""


def roughness(pixels: Tensor) -> Tensor:
    """Total variation in brightness and colour jointly, summed over the pixels."""
    across, down = _steps(pixels)
    return _lengths(across, down, _stretched(across), _stretched(down)).sum()


def roughness_gradient(pixels: Tensor) -> Tensor:
    """The derivative of `roughness`, at a third of autograd's cost."""
    across, down = _steps(pixels)
    pull_across, pull_down = _stretched(across), _stretched(down)
    lengths = _lengths(across, down, pull_across, pull_down)
    pull_across, pull_down = pull_across / lengths, pull_down / lengths
    # The last step of each row and column is zero, so nothing wraps around.
    return pull_across.roll(1, -1) + pull_down.roll(1, -2) - pull_across - pull_down


def colourfulness_gradient(pixels: Tensor) -> Tensor:
    """Of a Gaussian prior on each pixel's colour, about most of its image's mean colour."""
    if pixels.shape[1] != 3:
        return torch.zeros_like(pixels)
    colours = to_opponents(pixels - _OWN_TINT * pixels.mean((2, 3), keepdim=True))
    return from_opponents(colours * pixels.new_tensor(_COLOUR_PRECISIONS).view(3, 1, 1))


def to_opponents(pixels: Tensor) -> Tensor:
    """A rotation of red, green and blue. Other channels stay as they are."""
    return _rotated(pixels, _OPPONENTS)


def from_opponents(colours: Tensor) -> Tensor:
    return _rotated(colours, _OPPONENTS.T)


def total_variation(pixels: Tensor) -> Tensor:
    """The mean absolute step between neighbours, across plus down."""
    across, down = _steps(pixels)
    return across.abs().mean() + down.abs().mean()


def balancing_weight(fit: Tensor, prior: Tensor, balance: float) -> Tensor:
    """The weight that makes the gradient `prior` `balance` times as long as the gradient `fit`.

    It has no unit, so one value serves every model, batch size and channel. Below 1, the prior
    can never overrule the update, and it fades by itself as the fit becomes exact.
    """
    return balance * fit.norm() / prior.norm().clamp(min=1e-30)


def balancing_weights(fit: Tensor, prior: Tensor, balance: float) -> Tensor:
    """The same for each image, since one weight would blur those that leave a faint trace."""
    own, smooth = (torch.linalg.vector_norm(t, dim=(1, 2, 3), keepdim=True) for t in (fit, prior))
    return balance * own / smooth.clamp(min=1e-30)


def _rotated(pixels: Tensor, rotation: Tensor) -> Tensor:
    if pixels.shape[1] != 3:
        return pixels
    return torch.einsum("ij,bjhw->bihw", rotation.to(pixels), pixels)


def _steps(pixels: Tensor) -> tuple[Tensor, Tensor]:
    right = torch.cat([pixels[..., 1:], pixels[..., -1:]], -1)
    below = torch.cat([pixels[..., 1:, :], pixels[..., -1:, :]], -2)
    return right - pixels, below - pixels


def _stretched(steps: Tensor) -> Tensor:
    if steps.shape[1] != 3:
        return steps
    return torch.lerp(steps.mean(1, keepdim=True), steps, _CHROMA**2)


def _lengths(across: Tensor, down: Tensor, pull_across: Tensor, pull_down: Tensor) -> Tensor:
    squares = torch.addcmul(across * pull_across, down, pull_down).sum(1, keepdim=True)
    return (squares + _ROUNDING**2).sqrt()
