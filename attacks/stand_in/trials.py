"""Run a stage's real code on flat vectors, with the attacker's own randomness."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.channel.channel import Channel
from harness.channel.compressor import StandIn
from harness.core.randomness import borrowed_global_generators, derive_seed, torch_stream
from meta import Params

from ..derived import Apply

Map = Callable[[Tensor], Tensor]
Run = Callable[[Tensor, int], Tensor]
"""A stage on a flat update, under the attacker's draw of that number."""

_DRAWS_COMPARED = 12
"""A stage that tosses one coin passes for deterministic once in 2,048 times."""


class _Attached(TorchFunctionMode):
    """Keeps the derivative through `detach` and `no_grad`, which a client has no use for."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.detach, torch.detach):
            return args[0]
        if func in (Tensor.numpy, Tensor.__array__):
            args = (args[0].detach(), *args[1:])
        with torch.enable_grad():
            return func(*args, **(kwargs or {}))


class Layout:
    """Named tensors as one vector, of float32 at least.

    Attributes:
        eps: The precision of the coarsest tensor.
    """

    def __init__(self, like: Params) -> None:
        self._order, self._empty = list(like), {n: t for n, t in like.items() if not t.numel()}
        like = {name: tensor for name, tensor in like.items() if tensor.numel()}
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
        return self._complete({name: part.to(dtype, copy=True) for (name, dtype), part in parts})

    def _complete(self, tensors: Params) -> Params:
        tensors = tensors | self._empty
        return {name: tensors[name] for name in self._order}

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
            update, generator = self.named(vector), torch_stream(draw, "stand-in draws")
            mode = (
                _Attached() if vector.requires_grad and torch.is_grad_enabled() else nullcontext()
            )
            # Code that ignores its generator must neither see nor move the caller's.
            with borrowed_global_generators(derive_seed(draw, "stand-in")), mode:
                update = apply(update, generator)
            return self.flat(update)

        return run

    def sending(self, channel: Channel) -> Run:
        def apply(update: Params, generator: torch.Generator) -> Params:
            seed = int(torch.randint(2**62, (), generator=generator))
            payload, _ = channel.send(update, origin="", seed=seed)
            return channel.receive(payload, origin="", like=update)

        return self.running(apply)

    def applying(self, run: Run) -> Apply:
        def apply(update: Params, generator: torch.Generator) -> Params:
            draw = int(torch.randint(2**62, (), generator=generator))
            return self.named(run(self.flat(update), draw))

        return apply

    def lifted(self, function: Map) -> StandIn:
        """`function` on named tensors, which keep their types."""

        def lift(update: Params) -> Params:
            parts = zip(self.shapes, self.parts(function(self.flat(update))), strict=True)
            return self._complete({name: part.to(update[name]) for name, part in parts})

        return lift

    def lowered(self, function: StandIn) -> Map:
        return lambda vector: self.flat(function(self.named(vector)))


def first_draw(run: Run) -> Map:
    return lambda vector: run(vector, 0)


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
