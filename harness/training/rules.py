"""What a client's steps follow. Each class here configures one of `meta`'s gradient rules."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_serializer, model_validator

import meta
from meta import Params
from meta.internals import BatchNorm

from ..core.errors import InputError
from ..core.registry import Registry
from ..modalities.examples import Examples
from ..privacy.distortion import Distortion, Stage
from ..privacy.events import SampledGaussianSteps
from ..privacy.mechanisms import noised
from .per_example import clipped_sum, factorable_weights

StepGradient = Callable[[Params, Examples], Params]


class Rule(Stage):
    """The gradient of one step, and the examples that it takes.

    `generator` is the client's private randomness. It is None in an attacker's replay.
    """

    parts: ClassVar[int] = 1
    """Into how many batches a step's examples are cut, each of which the model sees by itself."""
    per_example: ClassVar[bool] = False
    """Whether a step needs each example's gradient apart."""

    @property
    def passes(self) -> int:
        """About how many plain gradients a step costs."""
        return self.parts

    @abstractmethod
    def bind(
        self, loss: meta.LossGradient, batch_size: int, generator: torch.Generator | None
    ) -> StepGradient: ...

    def sample(
        self, examples: Examples, schedule: list[slice], generator: torch.Generator | None
    ) -> Iterator[Examples]:
        return (examples.subset(index) for index in schedule)


RULES: Registry[Rule] = Registry("rule", Rule, built_in="harness.training.private_per_fedavg")


@RULES.register("plain")
class Plain(Rule):
    """The gradient of the loss."""

    def bind(
        self, loss: meta.LossGradient, batch_size: int, generator: torch.Generator | None
    ) -> StepGradient:
        return lambda params, examples: loss(params, examples.batch())

    def distortion(self) -> Distortion:
        return Distortion()


@RULES.register("per-fedavg")
class PerFedAvg(Rule):
    """MAML's gradient: adapt on the first half of each batch, and take the loss on the second.

    A batch of one example serves as both halves.

    Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning", 2020.

    Args:
        inner_lr: The learning rate of the adaptation.
        inner_steps: How many steps the adaptation takes.
        first_order: Leave out the second derivatives, which is cheaper and approximate.
    """

    parts = 2

    inner_lr: PositiveFloat = 0.05
    inner_steps: PositiveInt = 1
    first_order: bool = False

    @property
    def passes(self) -> int:
        return self.inner_steps + 2

    def bind(
        self, loss: meta.LossGradient, batch_size: int, generator: torch.Generator | None
    ) -> StepGradient:
        inner = meta.optim.SGD(self.inner_lr)
        maml = meta.MAMLGradient(loss, inner, self.inner_steps, self.first_order)

        def rule(params: Params, examples: Examples) -> Params:
            middle = len(examples) // 2
            support, query = slice(0, max(middle, 1)), slice(middle, len(examples))
            return maml(params, (examples.batch(support), examples.batch(query)))

        return rule

    def distortion(self) -> Distortion:
        return Distortion()


@RULES.register("dp-sgd")
class DPSGD(Rule):
    """Clip each example's gradient to `clip`, sum, and add noise of `noise_multiplier * clip`.

    Each step takes each example with probability batch size / examples (Poisson sampling), as the
    accountant assumes. A replay knows neither those draws nor the noise, and takes the batches in
    order. BatchNorm in train mode is refused, since it mixes examples.

    This gives a local epsilon for each example that a client does not hold out. It compares two
    datasets that differ in one example, which in one of them has no gradient. A round's line calls
    that the relation "zero-out". Replacing the example by any other is two such steps, which gives
    twice the epsilon at `(1 + exp(epsilon)) * delta`.

    There is no epsilon, and `no_epsilon` says why, in any of these cases:

    - The data is one graph, in which a node also shapes its neighbours' gradients.
    - `max_examples` is set, or the model has running statistics.
    - A defence acts on batches or gradients.
    - A client algorithm of your own does not declare `PostProcessing`.
    - The rule is a subclass that declares no `privacy_event`.

    Abadi et al., "Deep Learning with Differential Privacy", 2016.

    Args:
        clip: The bound on the L2 norm of each example's gradient.
        noise_multiplier: The standard deviation of the noise on the sum, in units of `clip`.
        epsilon: In place of `noise_multiplier`, what the whole federation may spend.
    """

    per_example = True

    clip: PositiveFloat = 1.0
    noise_multiplier: NonNegativeFloat = 1.0
    epsilon: PositiveFloat | None = None
    """In place of `noise_multiplier`: what a whole federation may spend. It works the noise out."""

    @model_validator(mode="after")
    def _one_of_the_two(self) -> Self:
        if self.epsilon is not None and "noise_multiplier" in self.model_fields_set:
            raise ValueError("give either epsilon or noise_multiplier.")
        return self

    @model_serializer(mode="wrap")
    def _without_the_other(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unused = "epsilon" if self.epsilon is None else "noise_multiplier"
        return {key: value for key, value in dump(self).items() if key != unused}

    def sample(
        self, examples: Examples, schedule: list[slice], generator: torch.Generator | None
    ) -> Iterator[Examples]:
        rate = schedule[0].stop / len(examples)
        for index in schedule:
            if generator is None:
                yield examples.subset(index)
            else:
                taken = torch.rand(len(examples), generator=generator) < rate
                yield examples.subset(taken.nonzero()[:, 0])

    def bind(
        self, loss: meta.LossGradient, batch_size: int, generator: torch.Generator | None
    ) -> StepGradient:
        self._check(loss, generator)
        dense: list[str] | None = None

        def rule(params: Params, examples: Examples) -> Params:
            nonlocal dense
            if dense is None and len(examples) > 1:
                dense = factorable_weights(loss, params, examples)
            of = partial(loss, params)
            total = clipped_sum(loss, of, params, examples, self.clip, dense or ())
            return self._noisy_mean(total, batch_size, generator)

        return rule

    def distortion(self) -> Distortion:
        return Distortion(scaled=True, noise=self.noise_multiplier * self.clip)

    def privacy_event(self) -> SampledGaussianSteps | None:
        return SampledGaussianSteps(self.noise_multiplier) if self.noise_multiplier else None

    def _check(self, loss: meta.LossGradient, generator: torch.Generator | None) -> None:
        if self.epsilon is not None and generator is not None:
            raise InputError("A target epsilon needs a federation. Give dp-sgd a noise_multiplier.")
        if any(isinstance(m, BatchNorm) and m.training for m in loss.monkey.modules()):
            raise InputError(
                "dp-sgd needs a gradient for each example, and BatchNorm in train mode mixes "
                "them. Use GroupNorm, as with --set model.norm=group, or freeze it in eval mode."
            )

    def _noisy_mean(self, total: Params, count: int, generator: torch.Generator | None) -> Params:
        if generator is not None:
            total = noised(total, self.noise_multiplier * self.clip, generator)
        return {name: tensor / count for name, tensor in total.items()}
