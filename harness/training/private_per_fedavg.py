"""Per-FedAvg's gradient, with DP-SGD wherever it meets the examples."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

import meta
from meta import Params
from meta.params import Batch

from ..modalities.examples import Examples
from ..privacy.distortion import Distortion
from ..privacy.events import SampledGaussianSteps
from .per_example import clipped_sum
from .rules import DPSGD, RULES, StepGradient


@RULES.register("dp-per-fedavg")
class PrivatePerFedAvg(DPSGD):
    """`(I - a H(w)) g(w - a g(w))`, where the three factors take independent samples.

    That is the estimate of Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning", 2020.
    Clipping only the result would bound nothing, since one example of the adaptation changes all
    the others' gradients. So each gradient and each product with the Hessian is a step of DP-SGD,
    with its own Poisson sample, clipping and noise, and the accountant counts them all.

    The strategy `per-fedavg` chooses this rule under `dp-sgd`, and the settings are those of the
    two.
    """

    inner_lr: PositiveFloat = 0.05
    inner_steps: PositiveInt = 1
    first_order: bool = False

    @property
    def passes(self) -> int:
        return 1 + self.inner_steps * (1 if self.first_order else 2)

    def sample(
        self, examples: Examples, schedule: list[slice], generator: torch.Generator | None
    ) -> Iterator[Examples]:
        """A step draws its own samples. A replay takes one batch for them all."""
        return (examples.subset(index) if generator is None else examples for index in schedule)

    def bind(
        self, loss: meta.LossGradient, batch_size: int, generator: torch.Generator | None
    ) -> StepGradient:
        self._check(loss, generator)

        def private(of: Callable[[Batch], Params], params: Params, examples: Examples) -> Params:
            if generator is not None:
                (examples,) = DPSGD.sample(self, examples, [slice(batch_size)], generator)
            total = clipped_sum(loss, of, params, examples, self.clip)
            return self._noisy_mean(total, batch_size, generator)

        def rule(params: Params, examples: Examples) -> Params:
            path = []
            for _ in range(self.inner_steps):
                path.append(params)
                slope = private(partial(loss, params), params, examples)
                params = params | self._stepped(params, slope)
            gradient = private(partial(loss, params), params, examples)
            for point in () if self.first_order else reversed(path):
                product = private(partial(_hessian_times, gradient, loss, point), point, examples)
                gradient = self._stepped(gradient, product)
            return gradient

        return rule

    def distortion(self) -> Distortion:
        return super().distortion()

    def privacy_event(self) -> SampledGaussianSteps | None:
        noise = self.noise_multiplier
        return SampledGaussianSteps(noise, per_step=self.passes) if noise else None

    def _stepped(self, start: Params, direction: Params) -> Params:
        return {name: start[name] - self.inner_lr * tensor for name, tensor in direction.items()}


def _hessian_times(vector: Params, loss: meta.LossGradient, params: Params, batch: Batch) -> Params:
    def along(free: Params) -> Tensor:
        gradient = loss(params | free, batch)
        return torch.stack([(g.to_dense() * vector[n]).sum() for n, g in gradient.items()]).sum()

    return meta.rules.gradient(along, loss.trainable(params))
