"""How large the crafted layers are, which depends on how the client trains.

The bins' layer is `inner` times a projection of unit variance. The layers after it send an error of
about `outer` back to each open unit. A step moves either layer in proportion to the other's scale,
so over several steps the thresholds drift, and the next layer's columns cease to be equal.
"""

import math

from torch import nn

from meta import optim

from ..training.local import LocalTraining
from ..training.optimizers import build_twin

_SWAY = 0.05
"""The part of the next layer's bias by which the bins may move that layer."""
_AMPLIFIED = 100.0
"""The error at the bins for a single step. Far more would overflow an update sent as float16."""
_SHIFT = 0.003
"""How far one example moves the thresholds for later ones, in deviations of the projection. Less
would bury the update in the rounding of the weights."""
_DRIFT = 0.01
"""How far a step moves the next layer's columns, as a part of their size."""
_BALANCE = 0.15
_OVER_ADAM = 1e5
_USUAL_BATCH = 64


class Scales:
    """The scales for a client that follows `training` on at most `count` examples.

    `overlap` is the typical inner product of two examples' features. `gain` is the factor by which
    the layers after the next one multiply errors.

    Attributes:
        drifts: Whether the client may take more than one step.
    """

    def __init__(self, model: nn.Module, training: LocalTraining | None, count: int | None) -> None:
        self.drifts, self._epsilon = False, None
        if training is None:
            return
        config, size = training.optimizer, training.batch_size
        is_one_batch = size is None or (count is not None and count <= size)
        self.drifts = training.epochs > 1 or not is_one_batch
        self._batch = min(size or count or _USUAL_BATCH, count or math.inf)
        self._rate = max(config.learning_rate, 1e-12) / max(1 - config.sgd_momentum, 0.01)
        if not isinstance(build_twin(model, config), optim.SGD):
            self._epsilon = config.adam_epsilon or 1e-8

    def most_gain(self, overlap: float) -> float:
        """The gain up to which neither layer need drift."""
        if not self.drifts or self._epsilon is not None:
            return math.inf
        return math.sqrt(_DRIFT * self._ratio(overlap) * math.sqrt(self._batch) / self._rate)

    def of_layers(
        self, units: int, overlap: float, gain: float, sway: float, sensitivity: float
    ) -> tuple[float, float]:
        """`inner` and `outer`.

        `sway` is the next layer's column over its bias, at an `outer` of 1. `sensitivity` is how
        far the projection moves when the layers before the bins step along its gradient.
        """
        product = _SWAY / (units * sway)
        if self.drifts and self._epsilon is not None:
            # Adam's steps have the size of its rate, so only large weights stay where they are.
            return _OVER_ADAM * self._rate, 1e3 * self._rate
        if self.drifts:
            if sensitivity:
                product = min(product, _SHIFT / (self._rate * units * sensitivity))
            # Where the gain cannot be lowered, the two kinds of drift are traded off.
            ratio = max(self._ratio(overlap), _BALANCE * gain / math.sqrt(overlap))
            return math.sqrt(product / ratio), math.sqrt(product * ratio)
        if self._epsilon is not None:
            # Far below its epsilon, Adam's step is proportional to the gradient.
            return 1e-5 * self._epsilon, 1e-5 * self._epsilon
        return 0.01 * product / _AMPLIFIED, _AMPLIFIED

    def _ratio(self, overlap: float) -> float:
        return _SHIFT * self._batch / (self._rate * overlap)
