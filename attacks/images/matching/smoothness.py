"""Find by trial whether a model has kinks, as ReLU and max pooling do."""

import math

import torch
from torch import Tensor, nn

from ..errors import heads_of, joined

_CROSSING_ACTIVATIONS = 300
"""A segment's length times the model's activations. Enough that it crosses several kinks."""
_SHORT_SEGMENT = 1e-3
"""Over this length, a smooth function's gradient is nearly linear."""
_JUMP = 0.05
_ROUNDING = 1e-5


@torch.enable_grad()
def has_kinks(model: nn.Module, start: Tensor, end: Tensor, activations: int) -> bool:
    """Whether the gradient by the input jumps on the way from the batch `start` towards `end`.

    Bisection keeps the half over which the gradient changes more. A smooth gradient ends up
    linear there, and a jump stays a jump.
    """

    def gradient(place: float) -> Tensor:
        batch = start.lerp(end, place).requires_grad_()
        outputs = joined(heads_of(model(batch.clone()), len(batch)))
        weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(outputs, batch, weights.to(outputs), materialize_grads=True)[0]

    low, high = 0.0, min(max(_CROSSING_ACTIVATIONS / max(activations, 1), _SHORT_SEGMENT), 1.0)
    at_low, at_middle, at_high = gradient(low), gradient(high / 2), gradient(high)
    for _ in range(int(math.log2(high / _SHORT_SEGMENT))):
        if (at_middle - at_low).norm() > (at_high - at_middle).norm():
            high, at_high = (low + high) / 2, at_middle
        else:
            low, at_low = (low + high) / 2, at_middle
        at_middle = gradient((low + high) / 2)
    bend = (at_low - 2 * at_middle + at_high).norm()
    return bool(bend > _JUMP * (at_high - at_low).norm() + _ROUNDING * at_middle.norm())
