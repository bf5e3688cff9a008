"""Match a batch of more images than classes by its head alone, where the head is wide.

The head's update holds the sum of each class's features. Matching it needs only first derivatives
of the earlier layers, whose own gradients cost more and add more noise than knowledge on such a
batch. The default attack does this where no dense layer separates the batch and the head holds at
least a third of the update's entries, as in the models `cnn` and `convnet`.

Images of one class can trade any patch without changing their sum. So the search lets whole images
move apart before their details do: it steps on coarse copies, down to one pixel, and starts the
finest levels later the more images share a class. Such images also get a Gaussian prior on colour.
Where pixel values outnumber the head's equations they are shaken by fading noise, so that what the
update does not settle stays blurred. ReLU and max pooling keep their values but take soft
derivatives, which harden as the search goes on. An image that is alone in its class comes back
sharp, and those that share one come back as patchworks of each other.

Every tensor is still matched under top-k, low rank, signs, an adaptive optimizer, Per-FedAvg, a
client algorithm, a defence within the steps, several steps of train-mode BatchNorm, on a smooth
network, or with `route="replay"`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from harness.observation import Observation
from meta import Params

from ...steps import surrogate_model
from ..head import Head, find_head
from ..soft_pooling import SoftPooling
from .descent import Descent
from .guess import Targets
from .labelling import has_parts
from .metric import Metric
from .priors import colourfulness_gradient, roughness_gradient
from .problem import Problem
from .pyramid import ShapesFirstAdam
from .signs import RoundedKinks, shows_signs

_LEAST_SHARE = 1 / 3
"""Of the update's entries, that the head must hold."""
_WHITENING = 0.8
"""The faint rows, as of a class that is absent, alone hold what all the images have in common."""
_KINK_WIDTH, _TEMPERATURE = (0.2, 0.02), (0.15, 0.01)
"""Of the soft derivatives of ReLU and max pooling, at the first step and at the last."""
_JITTER, _JITTER_UNTIL = 0.25, 0.85
"""In pixel values, at the first step. What survives it is common to the many images that fit."""
_COLOUR_WEIGHT = 0.5
_DETAIL_FROM = 0.9


def wide_head(problem: Problem) -> Head | None:
    """The head, if it is best matched alone. The labels are not read yet: that can take long."""
    seen, declared = problem.observation, problem.distortion
    if problem.inputs.count <= problem.classes or not problem.is_classifier:
        return None
    if declared.masked or declared.projected or declared.unknown or problem.runs_plug_ins:
        return None
    if problem.is_adaptive or shows_signs(seen) or has_parts(seen):
        return None
    if problem.normalises_by_batch and problem.steps > 1:  # Each step had its own statistics.
        return None
    head = find_head(seen.model, problem.inputs)
    if head is None or head.weight not in seen.update or not seen.update[head.weight].any():
        return None
    size = sum(tensor.numel() for tensor in seen.update.values())
    is_wide = seen.update[head.weight].numel() >= _LEAST_SHARE * size
    return head if is_wide and not problem.is_smooth else None


class WideHeadProblem(Problem):
    """Every tensor is frozen at the surrogate point, but for those of `head`."""

    is_matched_by_head = True
    why_unmatched = "the head says more of so large a batch, at less cost"

    def __init__(self, observation: Observation, head: Head) -> None:
        self._names = [head.weight, head.bias or head.weight]
        super().__init__(observation)
        self.origin = surrogate_model(observation, unmoved=self._names)
        # A clip depends on every tensor, and the surrogate's gain stands for it.
        self.needs_surrogate = self.steps > 1 or self.distortion.scaled

    def working_model(self, lean: bool) -> nn.Module:
        model = super().working_model(lean)
        for name, weight in model.named_parameters():
            weight.requires_grad &= name in self._names
        return model

    def metric(self, target: Params, statistics: Params, unmixers: Params) -> Metric:
        return Metric(target, statistics, self.inputs.count, unmixers, row_power=_WHITENING)


class WideHeadDescent(Descent):
    """The more images share a class, the more each is shaken, and held to a photograph's look."""

    _progress = 0.0

    def trace(self, generator: torch.Generator) -> None:
        """A recording would hold the derivatives' softness fixed."""

    def step(self, step_size: float, balance: float, progress: float) -> None:
        self._progress = progress
        super().step(step_size, balance, progress)

    def _pixel_steps(self, pixels: Tensor) -> ShapesFirstAdam:
        return ShapesFirstAdam(pixels, _DETAIL_FROM * self._crowding())

    def _prior(self, pixels: Tensor) -> Tensor:
        weight = _COLOUR_WEIGHT * self._crowding()
        return roughness_gradient(pixels) + weight * colourfulness_gradient(pixels)

    def _evaluation(self) -> Sequence[Tensor]:
        pixels, *others = self.guess
        width, temperature = (
            first + self._progress * (last - first) for first, last in (_KINK_WIDTH, _TEMPERATURE)
        )
        jitter = _JITTER * self._openness() * max(1 - self._progress / _JITTER_UNTIL, 0)
        shaken = pixels + jitter * self._crowding() * _texture(pixels)
        with RoundedKinks(width), SoftPooling(temperature):
            return self._evaluate(shaken, *others, self._held_variances, *self._metric.factors)

    def _openness(self) -> float:
        """The fraction of the pixel values for which the head has no equation."""
        entries = sum(tensor.numel() for tensor in self.simulation.target.values())
        equations = entries * (1 - 1 / self.problem.classes)  # Its rows sum to zero.
        return max(1 - equations / self.guess.pixels.numel(), 0.0)

    def _crowding(self) -> Tensor:
        """For each image, the fraction of its class that the others make up."""
        labels = self.guess.targets
        labels = labels if self.simulation.targets is Targets.LABELS else labels.argmin(1)
        return (1 - 1 / labels.bincount()[labels]).to(self.guess.pixels).view(-1, 1, 1, 1)


def _texture(pixels: Tensor) -> Tensor:
    """Grey noise of about unit size, at the scale of a pixel and of a few."""
    count, _, *size = pixels.shape
    fine, coarse = (
        torch.randn(count, 1, *(-(-side // scale) for side in size)).to(pixels) for scale in (1, 3)
    )
    return 0.7 * fine + interpolate(coarse, size, mode="bilinear")
