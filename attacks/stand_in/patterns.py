"""Tell noise from draws that only look like it, and that a stronger attack could filter out."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .trials import Layout, Run

_DRAWS, _ROWS, _COLUMNS, _VALUES = 24, 128, 256, 1024
_FEWEST_VALUES, _FEWEST_ROWS = 128, 8
_START, _ALIKE = 32, 0.8
"""A generator that is seeded anew for each tensor starts them all alike."""
_WEAK = 0.1
"""Noise under this share of a tensor hides nothing, and may be mostly rounding."""
_TIES, _TYPICAL, _FLATNESS = 0.05, 0.2, 0.25
"""Gaussian and Laplace noise have next to no ties, and over 0.5 for each of the other two."""
_SPARED = 0.002
_FEW_VALUES = "takes few values, or spares some entries"


def pattern_in(
    run: Run, layout: Layout, probe: Tensor, skipped: list[bool] | None = None
) -> str | None:
    """How a stage's noise differs from fresh, independent, continuous draws, if it does.

    The attacks treat all noise as Gaussian, so their failure shows nothing of any other kind.
    """
    draws = [list(map(_corner, layout.parts(run(probe, draw)))) for draw in range(_DRAWS)]
    starts, given, is_coarse = [], layout.parts(probe), layout.eps > 1e-6
    for at, own in enumerate(zip(*draws, strict=True)):
        flat = torch.stack(own).flatten(1)
        is_strong = (flat - flat[0]).norm(dim=1).max() > _WEAK * flat[0].norm()
        if not is_strong or flat.shape[1] < _START or (skipped and skipped[at]):
            continue
        starts.append(normalize((flat[1:] - flat[:-1])[:, :_START].flatten(), dim=0))
        if any(abs(starts[-1] @ earlier) > _ALIKE for earlier in starts[:-1]):
            return "repeats from one tensor to another"
        if flat.shape[1] < _FEWEST_VALUES:
            continue
        if not torch.pdist(flat).all():
            return "repeats from one message to another"
        # An entry that is spared equals the input, or what it was when it was last spared.
        ties = torch.cat([flat, _corner(given[at]).view(1, -1)]).sort(0).values.diff(dim=0) == 0
        if not is_coarse and ties.sum() > 3 + _SPARED * ties.numel():
            return _FEW_VALUES
        if found := _pattern(own[1] - own[0], is_coarse):
            return found
    return None


def _corner(tensor: Tensor) -> Tensor:
    matrix = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    return matrix[:_ROWS, :_COLUMNS].to("cpu", torch.float64, copy=True)


def _pattern(noise: Tensor, is_coarse: bool) -> str | None:
    size = noise.square().mean().sqrt()
    gaps = noise.flatten()[:: max(1, noise.numel() // _VALUES)].sort().values.diff()
    if not is_coarse and (gaps < 2e-6 * size).double().mean() > _TIES:
        return _FEW_VALUES
    if noise.abs().median() < _TYPICAL * size:
        return "is far weaker on some entries than on others"
    if min(noise.shape) >= _FEWEST_ROWS:
        values = torch.linalg.svdvals(noise)
        if values.median() < _FLATNESS * values.square().mean().sqrt():
            return "is correlated from entry to entry"
    return None
