"""The BatchNorm statistics that a guess would leave behind."""

from functools import partial

import torch
from torch import Tensor, nn

from harness.observation import Observation
from meta import Params
from meta.internals import BatchNorm

_ROUNDING = 1e-5
"""A variance below this fraction of its buffer is lost among what that held before."""


class Statistics:
    """Watches the BatchNorm layers of `model`, the attacker's own copy.

    Args:
        observation: Train-mode layers are watched only where it grants their statistics.
        model: Gets a hook on each watched layer.
        running: Also watch eval-mode layers, whose running statistics are a prior on any batch.

    Attributes:
        target: The watched buffers, as granted or as the model holds them.
    """

    def __init__(self, observation: Observation, model: nn.Module, running: bool) -> None:
        self.target: Params = {}
        self._momenta: dict[str, float | None] = {}
        self._seen: dict[str, list[Tensor]] = {}
        self._before: Params = {}
        self._counts: dict[str, int] = {}
        self._fresh: dict[str, float] = {}  # The share of a buffer that the client's batches made.
        self._seen_in_order: list[str] = []
        granted = observation.statistics or {}
        for prefix, layer in model.named_modules():
            if not isinstance(layer, BatchNorm) or layer.running_mean is None:
                continue
            names = [f"{prefix}.running_{moment}".lstrip(".") for moment in ("mean", "var")]
            if layer.training and layer.momentum != 0 and all(name in granted for name in names):
                for name in names:
                    self._before[name] = model.get_buffer(name).clone()
                    self.target[name] = granted[name].to(self._before[name])
                    self._momenta[name] = layer.momentum
                    self._counts[name] = int(layer.num_batches_tracked or 0)
            elif running and not layer.training:
                self.target |= {name: model.get_buffer(name) for name in names}
            else:
                continue
            layer.register_forward_pre_hook(partial(self._record, names))

    def forget(self) -> None:
        self._seen.clear()

    def take(self) -> Params:
        """What the forward passes since `forget` make of each buffer in `target`."""
        self._seen_in_order = list(self._seen)
        return {name: self._buffer(name, self._seen.pop(name, [])) for name in self.target}

    def standardised(self, residuals: Params) -> list[Tensor]:
        """For each layer, its residuals without what the buffers held before the client's steps.

        They are the means' differences in standard deviations, and then the logarithms of the
        variances' ratios. The layers come in the order in which they ran, and idle ones last.
        """
        layers = []
        names = list(dict.fromkeys([*self._seen_in_order, *self.target]))
        for mean, variance in zip(names[::2], names[1::2], strict=True):
            fresh, sent = self._fresh.get(variance, 1.0), self.target[variance]
            floor = _ROUNDING * sent.abs() + 1e-12
            own = (sent - (1 - fresh) * self._before[variance]).clamp(min=0) + floor
            ratio = (own + residuals[variance]).maximum(floor) / own
            layers.append(torch.cat([residuals[mean] / (fresh * own).sqrt(), ratio.log()]))
        return layers

    def _buffer(self, name: str, batches: list[Tensor]) -> Tensor:
        if not batches:
            return self.target[name]
        if name not in self._momenta:
            return sum(batches[1:], batches[0]) / len(batches)
        value, momentum = self._before[name], self._momenta[name]
        fresh = 0.0
        for step, batch in enumerate(batches, 1):
            rate = momentum or 1 / (self._counts[name] + step)
            value, fresh = value.lerp(batch, rate), fresh + rate * (1 - fresh)
        self._fresh[name] = fresh
        return value

    def _record(self, names: list[str], _: nn.Module, args: tuple[Tensor, ...]) -> None:
        values = args[0]
        dims = [0, *range(2, values.dim())]
        count = values.numel() // values.shape[1]
        mean = values.mean(dims, keepdim=True)
        variance = (values - mean).square().sum(dims) / max(count - 1, 1)
        for name, moment in zip(names, (mean.flatten(), variance), strict=True):
            self._seen.setdefault(name, []).append(moment)
