"""The message that a client would have sent, had it held the attacker's guess."""

from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from torch import nn

import meta
from harness.channel.messages import joined
from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator, draws_random_numbers
from harness.modalities.examples import Examples
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.training.local import one_gradient
from harness.training.optimizers import OPTIMIZERS
from harness.training.rules import Rule
from meta import Params
from meta.forward.special_modules import require_supported
from meta.internals import DropoutBase, NormBase
from meta.params import LossFunction

from .distortion import described, stages
from .stand_in import channel_stand_in, undone


class Replay:
    """Examples in, received update out, differentiably.

    Args:
        observation: Says how the client trained and sent.
        model: Runs in place of the observation's model.
        loss_fn: Runs in place of the client's loss.
    """

    def __init__(
        self,
        observation: Observation,
        *,
        model: nn.Module | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        self._observation = undone(observation)
        self._model = observation.model if model is None else model
        self._loss_fn = observation.loss_fn if loss_fn is None else loss_fn
        self._weights = {n: w.detach() for n, w in trainable_parameters(self._model).items()}
        self._gradient = meta.LossGradient(self._model, self._loss_fn)
        self._channel = channel_stand_in(observation)

    def __call__(self, examples: Examples) -> Params:
        return self._mean([self.channel(self._local(own)) for own in self._split(examples)])

    def unsent(self, examples: Examples) -> Params:
        """The update as it enters the channel."""
        return self._update(self._mean([self._local(own) for own in self._split(examples)]))

    def channel(self, sent: Params) -> Params:
        """The update as it would arrive. The observed extras stand for any that `sent` lacks."""
        return self._update(self._channel(joined(sent, self._observation.extras) | sent))

    def _update(self, sent: Params) -> Params:
        return {name: sent[name] for name in self._weights}

    def gradient(self, examples: Examples, shift: Params | None = None) -> Params:
        """One gradient of all the examples, at the broadcast weights less `shift`."""
        weights = self._weights
        if shift is not None:
            weights = {name: weight - shift[name] for name, weight in weights.items()}
        grads = self._gradient(weights, examples.batch())
        return {n: grads[n].to_dense() if n in grads else 0 * w for n, w in self._weights.items()}

    def _local(self, examples: Examples) -> Params:
        return self._observation.replay(examples, model=self._model, loss_fn=self._loss_fn)

    def _split(self, examples: Examples) -> list[Examples]:
        counts = self._observation.clients
        # A guess at a graph may have any number of nodes, and is then taken for one client's.
        if counts is None or sum(counts) != len(examples):
            return [examples]
        ends = zip(counts, accumulate(counts), strict=True)
        return [examples.subset(slice(end - count, end)) for count, end in ends]

    def _mean(self, updates: list[Params]) -> Params:
        counts = self._observation.clients
        if counts is None or len(updates) == 1:
            return updates[0]
        total = {name: counts[0] / sum(counts) * tensor for name, tensor in updates[0].items()}
        for count, update in zip(counts[1:], updates[1:], strict=True):
            total = {n: t.add(update[n], alpha=count / sum(counts)) for n, t in total.items()}
        return total


class BareReplay(Replay):
    """Leaves out the client's algorithm, and its defences of the batch and the gradient."""

    def _local(self, examples: Examples) -> Params:
        training = self._observation.training
        if training is None:
            return one_gradient(self._model, self._weights, examples, self._loss_fn, ())
        return training.replay(self._model, examples, loss_fn=self._loss_fn)


def check_replayable(model: nn.Module) -> None:
    """Refuse a model that cannot run on other weights than its own, such as TorchScript."""
    for name, module in model.named_modules():
        try:
            require_supported(module, name and f"{name}.")
        except (TypeError, ValueError) as error:
            raise InputError(f"This model cannot be attacked. {error}") from error


@torch.no_grad()
def check_ties(model: nn.Module, probe: Any) -> None:
    """Refuse a model that runs on `probe`, but reads a stored view or function of its weights."""
    try:
        meta.functional_forward(model, {n: w.clone() for n, w in model.named_parameters()}, probe)
    except RuntimeError as error:
        raise InputError(f"This model cannot be attacked. {error}") from error


def approximations(observation: Observation) -> list[str]:
    """Sentences on why even the true data may not replay to the observed update."""
    return known_differences(observation) + undeclared(observation)


def undeclared(observation: Observation) -> list[str]:
    return [
        f"What {described(stage)} does to the message is not declared."
        for stage in stages(observation)
        if stage.distortion().unknown
    ]


def known_differences(observation: Observation) -> list[str]:
    """Those of the `approximations` that are known to make a difference."""
    reasons = list(observation.caveats)
    if any(drops_out(m) or _holds_dropout_rate(m) for m in observation.model.modules()):
        reasons.append("The client's dropout masks are unknown.")
    elif _is_random(observation):
        reasons.append("The model draws random numbers, as for dropout. The client's are unknown.")
    if (training := observation.training) is not None:
        name = training.optimizer.optimizer
        if not OPTIMIZERS[name].exact_twin:
            reasons.append(f"The replay of {name} leaves out the rounding of its 8-bit state.")
        rule = training.rule
        if rule.distortion().noise or type(rule).sample is not Rule.sample:
            reasons.append(f"The batches or the noise that {described(rule)} drew are unknown.")
    for stage in stages(observation):
        if stage.distortion().mixed:
            reasons.append(f"How {described(stage)} mixed the examples is unknown.")
        if stage.distortion().sampled:
            reasons.append(f"The noise that the model drew under {described(stage)} is unknown.")
    return reasons


def without_randomness(model: nn.Module) -> nn.Module:
    """Turns off all that is random in `model`. Each normalisation layer keeps its own mode."""
    for module in model.modules():
        module.training &= isinstance(module, NormBase)
    return model


def drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return module.training and module.dropout > 0
    return isinstance(module, DropoutBase) and module.training and module.p > 0


def _holds_dropout_rate(module: nn.Module) -> bool:
    """Graph attention layers and RNNs hold theirs as a number, which `drops_out` does not see."""
    rate = getattr(module, "dropout", 0)
    return module.training and isinstance(rate, int | float) and rate > 0


@torch.no_grad()
def _is_random(observation: Observation) -> bool:
    """Found by running the model, since `F.dropout` and stochastic depth leave no other sign."""
    if not isinstance(observation.inputs, ImageInput):
        return False
    like = next(observation.model.parameters())
    with borrowed_torch_generator(0, like.device), suppress(RuntimeError, ValueError):
        batch = observation.inputs.normalise(torch.rand(2, *observation.inputs.shape).to(like))
        return draws_random_numbers(lambda: copy_model(observation.model)(batch), like.device)
    return False
