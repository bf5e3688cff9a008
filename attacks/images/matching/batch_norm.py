"""The search through a network that normalises by the batch, as BatchNorm does in train mode.

Each such layer centres its units on the ReLU's kink, so a small change of the pixels flips many
of them, and every flip shakes the errors of all earlier layers. A guess that looks right then has
a gradient that is mostly noise. Three things bring out the rest:

- A ReLU passes errors back by the chance that it is on, and hardens as the search goes on.
- Each tensor is whitened by what the updates of any images have in common, and is compared by its
  cosine, since the softened errors are smaller than the true ones.
- The update says nothing of brightness and contrast, so the prior would fade the images. They are
  set after each step, from the first layer's running statistics where the attacker has those.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from meta import Params

from ..head_reading import HeadReading
from ..labels import made_up_images
from .descent import Descent
from .metric import Metric
from .problem import Problem
from .signs import RoundedKinks
from .simulation import Simulation

_KINK_WIDTHS = 0.6, 0.15
"""At the first step and at the last."""
_REFRESHES = 4, 32
"""Each step tries one batch of made-up images. After so many, the whitening is worked out."""
_LONGEST_SIDE = 1200
_POWER, _DAMPING = 0.6, 0.05
_STATISTICS_WEIGHT = 0.08
"""Of all the layers' statistics together, beside the update's."""
_FLOOR = 1e-3
"""A relative squared residual below which a block gains no more weight."""
_TYPICAL_CONTRAST = 0.23
"""The standard deviation of a batch of photographs."""
_TYPICAL_UNTIL = 0.85
"""Later steps are too short to fade an image, and may find its own contrast if that shows."""
_LARGEST_CORRECTION = 0.1
_PROBE, _RIDGE = 0.05, 0.05


class BatchNormDescent(Descent):
    """Its preparation is spread over the first steps, so that a short budget is kept."""

    _metric: "_WhitenedMetric"

    def __init__(
        self,
        problem: Problem,
        simulation: Simulation,
        pixels: Tensor,
        targets: Tensor,
        head: HeadReading | None = None,
    ) -> None:
        super().__init__(problem, simulation, pixels, targets, head)
        unmixers = {head.weight: head.unmixer()} if head else {}
        self._metric = _WhitenedMetric(problem, simulation, unmixers)
        self._held_variances = pixels.new_zeros(self._metric.blocks)
        self._kink_width = _KINK_WIDTHS[0]
        self._exposure_solver: Tensor | None = None
        self._correction = pixels.new_zeros(pixels.shape[1] + 1)

    def trace(self, generator: torch.Generator) -> None:
        """A recording would freeze the kinks' width and the whitening."""

    def step(self, step_size: float, balance: float, progress: float) -> None:
        first, last = _KINK_WIDTHS
        self._kink_width = first + (last - first) * progress
        pixels = self.guess.pixels
        contrast = _contrast(pixels)
        super().step(step_size, balance, progress)
        if self._exposure_solver is None:
            if progress >= _TYPICAL_UNTIL:
                return
            self._correction[-1] = (_TYPICAL_CONTRAST / contrast).log()
        correction = self._correction.clamp(-_LARGEST_CORRECTION, _LARGEST_CORRECTION)
        correction[-1] += (contrast / _contrast(pixels)).log()
        pixels.copy_(_exposed(pixels, correction).clamp_(0, 1))

    def _gradients(self, *tensors: Tensor) -> list[Tensor]:
        with RoundedKinks(self._kink_width):
            return super()._gradients(*tensors)

    def _adapt_metric(self, residuals: Sequence[Tensor]) -> None:
        self._steps += 1
        if self._exposure_solver is not None:
            self._correction = -self._exposure_solver @ residuals[self._metric.first_layer]
        if self._steps <= _REFRESHES[-1]:
            self._prepare()

    @torch.no_grad()
    def _prepare(self) -> None:
        made_up = torch.empty_like(self.guess.pixels)
        made_up.copy_(made_up_images(len(made_up), self.problem.inputs))
        self._metric.sample(self.simulation(self.guess._replace(pixels=made_up))[0])
        if self._steps in _REFRESHES:
            self._metric.refresh()
        if self._steps == _REFRESHES[0] and self._metric.blocks > self._metric.first_layer:
            self._exposure_solver = self._solver_at(made_up)

    def _solver_at(self, pixels: Tensor) -> Tensor:
        """From the first layer's residual to the exposure that causes it, by ridge regression."""

        def residual(exposure: Tensor) -> Tensor:
            guess = self.guess._replace(pixels=_exposed(pixels, exposure))
            return self._metric.residuals(*self.simulation(guess))[self._metric.first_layer]

        identity = torch.eye(len(self._correction)).to(pixels)
        unchanged = residual(0 * identity[0])
        slopes = torch.stack([residual(_PROBE * row) - unchanged for row in identity]) / _PROBE
        return torch.linalg.solve(slopes @ slopes.T + _RIDGE * identity, slopes)


def _contrast(pixels: Tensor) -> Tensor:
    return pixels.var((0, 2, 3), correction=0).mean().sqrt() + 1e-6


def _exposed(pixels: Tensor, exposure: Tensor) -> Tensor:
    """`exposure` holds a shift for each channel, and then the logarithm of the contrast's gain."""
    mean = pixels.mean((0, 2, 3), keepdim=True)
    return (pixels - mean) * exposure[-1].exp() + mean + exposure[:-1, None, None]


class _WhitenedMetric(Metric):
    """A difference of unit vectors for each tensor, then one block for each layer's statistics.

    Attributes:
        first_layer: The place of the first such layer's block.
    """

    def __init__(self, problem: Problem, simulation: Simulation, unmixers: Params) -> None:
        target = {name: t for name, t in simulation.target.items() if t.any()}
        super().__init__(target, {}, problem.inputs.count, unmixers, problem.prunes_gradients)
        self._statistics = simulation.statistics
        self.first_layer = self.blocks
        layers = len(self._statistics.target) // 2 if self._statistics else 0
        each = _STATISTICS_WEIGHT * self._entries.sum() / max(layers, 1)
        self._entries = torch.cat([self._entries, each.expand(layers)])
        self.blocks += layers
        self._moments: dict[tuple[int, bool], Tensor] = {}
        self._whiteners: dict[tuple[int, bool], Tensor] = {}
        self._wanted = self._directions(target)

    def residuals(self, update: Params, statistics: Params) -> list[Tensor]:
        pairs = zip(self._directions(update), self._wanted, strict=True)
        layers = self._statistics.standardised(statistics) if self._statistics else []
        return [made - wanted for made, wanted in pairs] + [t / len(t) ** 0.5 for t in layers]

    def weigh(
        self, residuals: Sequence[Tensor], factors: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        plain = [residual.detach() for residual in residuals]
        squares = torch.stack([residual.square().sum() for residual in plain])
        return squares, (squares + _FLOOR) / self._entries, plain

    def sample(self, update: Params) -> None:
        """Add an update of made-up images to the second moments of rows and of columns."""
        for block, name in enumerate(self._matrices):
            matrix = _unit(self._block(name, update) / self._unit)
            for is_left, rows in ((True, matrix), (False, matrix.T)):
                if 1 < len(rows) <= _LONGEST_SIDE:
                    side = block, is_left
                    self._moments[side] = rows @ rows.T + self._moments.get(side, 0)

    def refresh(self) -> None:
        for (block, is_left), moment in self._moments.items():
            damped = moment / moment.diagonal().mean().clamp(min=1e-30)
            damped.diagonal().add_(_DAMPING)
            values, vectors = torch.linalg.eigh(damped)
            # Where more arrived than images would send, it is the channel's noise.
            target = _unit(self._block(self._matrices[block], self._target) / self._unit)
            arrived = (vectors.T @ (target if is_left else target.T)).square().sum(1)
            values = values + len(values) * arrived
            self._whiteners[block, is_left] = (vectors * values**-_POWER) @ vectors.T
        self._wanted = self._directions(self._target)

    def _directions(self, update: Params) -> list[Tensor]:
        blocks = [self._block(name, update) for name in self._matrices]
        if self._rest:
            blocks.append(torch.cat([update[name].flatten() for name in self._rest]))
        for (block, is_left), whitener in self._whiteners.items():
            blocks[block] = whitener @ blocks[block] if is_left else blocks[block] @ whitener
        return [_unit(block / self._unit) for block in blocks]


def _unit(tensor: Tensor) -> Tensor:
    return tensor * (tensor.square().sum() + 1e-20).rsqrt()
