"""Run a stage's real code on flat vectors, with the attacker's own randomness."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from harness.channel.compressor import StandIn
from harness.core.randomness import borrowed_global_generators, derive_seed, torch_stream
from meta import Params

from ..derived import Apply

Map = Callable[[Tensor], Tensor]
Run = Callable[[Tensor, int], Tensor]
"""A stage on a flat update, under the attacker's draw of that number."""

_DRAWS_COMPARED = 12
"""A stage that tosses one coin passes for deterministic once in 2,048 times."""


class Layout:
    """Named tensors as one vector, of float32 at least.

    Attributes:
        eps: The precision of the coarsest tensor.
    """

    def __init__(self, like: Params) -> None:
        self._dtypes = {name: tensor.dtype for name, tensor in like.items()}
        self.shapes = {name: tensor.shape for name, tensor in like.items()}
        self._sizes = [tensor.numel() for tensor in like.values()]
        self._dtype = torch.float64 if torch.float64 in self._dtypes.values() else torch.float32
        self._device = next(iter(like.values())).device
        self.eps = max(torch.finfo(dtype).eps for dtype in self._dtypes.values())

    def flat(self, tensors: Params) -> Tensor:
        parts = [tensors[name].reshape(shape.numel()) for name, shape in self.shapes.items()]
        return torch.cat([part.to(self._device, self._dtype) for part in parts])

    def named(self, vector: Tensor) -> Params:
        """Copies, since a stage may change its input in place."""
        parts = zip(self._dtypes.items(), self.parts(vector), strict=True)
        return {name: part.to(dtype, copy=True) for (name, dtype), part in parts}

    def parts(self, vector: Tensor) -> list[Tensor]:
        """A view for each tensor."""
        pairs = zip(vector.split(self._sizes), self.shapes.values(), strict=True)
        return [part.view(shape) for part, shape in pairs]

    def sums(self, vector: Tensor) -> Tensor:
        return torch.stack([part.sum(dtype=torch.float64) for part in self.parts(vector)])

    def norms(self, vector: Tensor) -> Tensor:
        return self.sums(vector.double().square()).sqrt()

    def spread(self, values: Tensor) -> Tensor:
        """Each tensor's value, for all its entries."""
        return values.to(self._dtype).repeat_interleave(self.sizes)

    @cached_property
    def sizes(self) -> Tensor:
        return torch.tensor(self._sizes, device=self._device)

    def typical(self, vector: Tensor) -> Tensor:
        """For each entry, the root mean square of its tensor, or of all where that one is zero."""
        own = self.norms(vector) / self.sizes.sqrt()
        overall = float(vector.double().square().mean().sqrt()) or 1.0
        return self.spread(own.where(own > 0, overall))

    def noise(self, number: int) -> Tensor:
        generator = torch_stream(number, "stand-in probe")
        return torch.randn(sum(self._sizes), generator=generator).to(self._device, self._dtype)

    def probe(self, like: Tensor) -> Tensor:
        """A made-up update. It is larger than `like`, so that a bound which that one met shows."""
        return 1.5 * like * self.noise(0).sign() + 0.1 * self.typical(like) * self.noise(1)

    def error(self, found: Tensor, meant: Tensor) -> float:
        """The relative error of the worst tensor. NaN counts as infinite."""
        errors = self.norms(found - meant) / self.norms(self.typical(meant))
        return float(errors.nan_to_num(torch.inf).max())

    def running(self, apply: Apply) -> Run:
        def run(vector: Tensor, draw: int) -> Tensor:
            # Code that ignores its generator must neither see nor move the caller's.
            with borrowed_global_generators(derive_seed(draw, "stand-in")):
                return self.flat(apply(self.named(vector), torch_stream(draw, "stand-in draws")))

        return run

    def applying(self, run: Run) -> Apply:
        def apply(update: Params, generator: torch.Generator) -> Params:
            draw = int(torch.randint(2**62, (), generator=generator))
            return self.named(run(self.flat(update), draw))

        return apply

    def lifted(self, function: Map) -> StandIn:
        """`function` on named tensors, which keep their types."""

        def lift(update: Params) -> Params:
            parts = zip(self.shapes, self.parts(function(self.flat(update))), strict=True)
            return {name: part.to(update[name]) for name, part in parts}

        return lift

    def lowered(self, function: StandIn) -> Map:
        return lambda vector: self.flat(function(self.named(vector)))


def is_random(run: Run, probe: Tensor) -> bool:
    first = run(probe, 0).nan_to_num()
    others = (run(probe, draw).nan_to_num() for draw in range(1, _DRAWS_COMPARED))
    return not all(torch.equal(other, first) for other in others)


def is_affine(function: Map, layout: Layout, like: Tensor) -> bool:
    one, other = (layout.typical(like) * layout.noise(number) for number in (2, 3))
    between = 0.25 * function(one) + 0.75 * function(other)
    return layout.error(function(0.25 * one + 0.75 * other), between) < 1e-4 + 10 * layout.eps


@torch.enable_grad()
def has_derivative(function: Map, layout: Layout, probe: Tensor) -> bool:
    """Whether autograd agrees with a finite difference. It does not through NumPy or rounding."""
    step = 0.01 * layout.typical(probe) * layout.noise(4)
    try:
        change = (function(probe + step) - function(probe - step)).detach() / 2
        weights = change / layout.typical(change).square()
        start = probe.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(start), start, weights)
    except Exception:  # A plug-in may raise anything at what it was not written for.
        return False
    # Each tensor that moves adds its size to the sum, so a detached one would be missed.
    is_reached = (layout.norms(slope) > 0).sum() >= (layout.norms(change) > 0).sum()
    return bool(is_reached and 0.7 < (slope @ step) / (weights @ change) < 1.4)


def straight_through(function: Map, linear: Map = lambda change: change) -> Map:
    """The value of `function`, with the derivative of `linear`."""

    def imitate(vector: Tensor) -> Tensor:
        with torch.no_grad():
            value = function(vector.detach())
        moved = linear(vector)
        return value + (moved - moved.detach())

    return imitate


def through(maps: list[Map], vector: Tensor) -> Tensor:
    for function in maps:
        vector = function(vector)
    return vector
