"""A client's steps, written once: the client runs them and the attacker replays them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import meta
from meta import Params
from meta.ops.dispatch import unwrapped
from meta.params import LossFunction

from ..channel.defences import Defence
from ..core.kernels import repeatable_kernels
from ..core.randomness import secret_stream
from ..core.registry import Component, SettingError
from ..modalities.examples import Examples
from ..models.state import check_real
from ..models.state import trainable_parameters as trainable_parameters
from ..tasks.mixed import taking_mixed_targets
from .defended import check_defences, defended
from .gradients import OwnGradient, PenalisedGradient
from .optimizers import OptimizerConfig, build_optimizer, build_twin
from .rules import RULES, Plain, Rule, StepGradient

MAX_STEPS = 10**7
Correction = Callable[[Params, Params], Params]
"""`(weights, gradient) -> gradient`, applied before each step."""


class LocalTraining(Component):
    """How a client trains in one round: its optimizer, its batches and the gradient it follows.

    It is the setting `training` of a federation, and it tells an attack how a message was made. A
    client calls `run`, and an attacker calls `replay`, which takes the same steps differentiably.

    The examples are cut into batches in the order given, and every epoch goes through the same
    batches, as in McMahan et al. (2017). A federated client shuffles them once a round. A round may
    have up to ten million steps.

    Args:
        optimizer: An `OptimizerConfig`, a dict of its settings, or only an optimizer's name.
        batch_size: The examples in a step. None puts them all in one batch.
        epochs: How many passes are made over the batches.
        rule: The gradient that each step follows, such as "plain" or "dp-sgd".
        proximal_mu: Adds `mu * (weights - starting weights)` to that gradient, as FedProx does.
        min_batch_size: A last batch of fewer examples joins the one before it. A federation raises
            this for a model that cannot train on one example, as BatchNorm often cannot.
    """

    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    batch_size: PositiveInt | None = 16
    epochs: PositiveInt = 1
    rule: Annotated[Rule, RULES.field()] = Field(default_factory=Plain)
    proximal_mu: NonNegativeFloat = 0.0
    min_batch_size: PositiveInt = Field(default=1, exclude_if=lambda size: size == 1)

    @field_validator("optimizer", mode="before")
    @classmethod
    def _by_name(cls, optimizer: Any) -> Any:
        return {"optimizer": optimizer} if isinstance(optimizer, str) else optimizer

    def schedule(self, count: int) -> list[slice]:
        """Which of `count` examples each step takes."""
        starts = range(0, count, self.batch_size or count)
        if len(starts) > 1 and count - starts[-1] < self.min_batch_size:
            starts = starts[:-1]
        if len(starts) * self.epochs > MAX_STEPS:
            raise SettingError(
                "training.epochs",
                f"{self.epochs:,} epochs of {count:,} examples are {len(starts) * self.epochs:,} "
                f"steps. A client lists its steps in memory, and the limit is {MAX_STEPS:,}.",
            )
        return list(map(slice, starts, [*starts[1:], count])) * self.epochs

    def largest_batch(self, count: int) -> int:
        """The most of `count` examples that the model sees at once."""
        return math.ceil(self.schedule(count)[0].stop / self.rule.parts)

    def check(self, model: nn.Module) -> None:
        """Raise now whatever would keep this from training `model`."""
        check_real(trainable_parameters(model))
        build_optimizer(model, self.optimizer)
        self.schedule(1)
        self.rule.bind(meta.LossGradient(model, cross_entropy), 1, None)

    @repeatable_kernels()
    def run(
        self,
        model: nn.Module,
        examples: Examples,
        *,
        loss_fn: LossFunction = cross_entropy,
        optimizer: torch.optim.Optimizer | None = None,
        secret: torch.Generator | None = None,
        defences: Sequence[Defence] = (),
        correction: Correction | None = None,
    ) -> float:
        """Train `model` in place, and return the mean of the losses that its steps met.

        Args:
            model: In the mode that it is to train in.
            examples: In the order of their batches.
            loss_fn: `(outputs, targets) -> scalar`, such as a `Task`.
            optimizer: One that already has state. By default a new one.
            secret: The client's private randomness. By default it is fresh.
            defences: Their batch and gradient stages run in each step. `model` has had their first.
            correction: `(weights, gradient) -> gradient`, applied before each step.
        """
        check_defences(defences, model, examples)
        optimizer = optimizer or build_optimizer(model, self.optimizer)
        params, loss_fn = trainable_parameters(model), _Recording(taking_mixed_targets(loss_fn))
        loss: meta.LossGradient = OwnGradient(model, loss_fn)
        if type(self.rule) is not Plain:
            loss = PenalisedGradient(model, loss_fn, dict(model.named_buffers()))
        generator = secret or secret_stream()
        rule, batches = self._steps(model, loss, params, examples, generator, defences, correction)
        with torch.no_grad():
            for batch in batches:
                grads = rule(params, batch)
                for name, parameter in params.items():
                    parameter.grad = grads.get(name)
                optimizer.step()
            for name, value in (loss.buffers or {}).items():
                own = model.get_buffer(name)
                if own is not None and own.shape == value.shape:
                    own.copy_(value)
        for parameter in params.values():
            parameter.grad = None
        return loss_fn.mean()

    def replay(
        self,
        model: nn.Module,
        examples: Examples,
        *,
        loss_fn: LossFunction = cross_entropy,
        defences: Sequence[Defence] = (),
        correction: Correction | None = None,
        weights: Params | None = None,
    ) -> Params:
        """The update that `run` would make, differentiable by the examples. `model` stays as is.

        It starts from `weights`, by default the model's own. The other arguments are `run`'s.
        """
        start = weights or {n: weight.detach() for n, weight in trainable_parameters(model).items()}
        loss = PenalisedGradient(model, taking_mixed_targets(loss_fn))
        rule, batches = self._steps(model, loss, start, examples, None, defences, correction)
        final = meta.adapt(rule, start, batches, build_twin(model, self.optimizer))
        return {name: start[name] - final[name] for name in start}

    def _steps(
        self,
        model: nn.Module,
        loss: meta.LossGradient,
        start: Params,
        examples: Examples,
        generator: torch.Generator | None,
        defences: Sequence[Defence],
        correction: Correction | None,
    ) -> tuple[StepGradient, Iterator[Examples]]:
        """The gradient that the optimizer follows, and each step's examples."""
        schedule = self.schedule(len(examples))
        rule = self.rule.bind(loss, schedule[0].stop, generator)
        rule = defended(rule, defences, model, loss.loss_fn, generator)
        if self.proximal_mu:
            rule = _corrected(rule, proximal(self.proximal_mu, start))
        if correction is not None:
            rule = _corrected(rule, correction)
        return rule, self.rule.sample(examples, schedule, generator)


def one_gradient(
    model: nn.Module,
    weights: Params,
    examples: Examples,
    loss_fn: LossFunction,
    defences: Sequence[Defence],
) -> Params:
    """The replay of a client that sends one gradient. It is dense, and zero where unused."""
    loss_fn = taking_mixed_targets(loss_fn)
    plain = Plain().bind(PenalisedGradient(model, loss_fn), len(examples), None)
    grads = defended(plain, defences, model, loss_fn, None)(weights, examples)
    return {n: grads[n].to_dense() if n in grads else 0 * weight for n, weight in weights.items()}


def proximal(mu: float, anchor: Params) -> Correction:
    """FedProx's pull towards where `anchor` is now."""
    fixed = {name: weight.detach().clone() for name, weight in anchor.items()}
    return lambda weights, gradient: {
        name: mu * (weights[name] - fixed[name].to(grad.dtype)) + grad
        for name, grad in gradient.items()
    }


def _corrected(rule: StepGradient, correction: Correction) -> StepGradient:
    return lambda params, examples: correction(params, rule(params, examples))


class _Recording:
    """A loss that keeps the mean of its values. Under `vmap`, each example's counts."""

    def __init__(self, loss_fn: LossFunction) -> None:
        self._loss_fn = loss_fn
        self._values: list[Tensor] = []

    def __call__(self, outputs: Any, targets: Tensor) -> Tensor:
        loss = self._loss_fn(outputs, targets)
        self._values.append(unwrapped(loss.detach()))
        return loss

    def mean(self) -> float:
        values = [value.reshape(-1) for value in self._values]
        return float(torch.cat(values).float().mean()) if values else math.nan
