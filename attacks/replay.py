"""The message that a client would have sent, had it held the attacker's guess."""

from contextlib import suppress
from itertools import accumulate

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd

import meta
from harness.channel.payload import from_bytes
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.examples import Examples
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.training.optimizers import OPTIMIZERS
from harness.training.rules import DPSGD
from meta import Params
from meta.params import LossFunction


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
        self._observation = observation
        self._model = observation.model if model is None else model
        self._loss_fn = observation.loss_fn if loss_fn is None else loss_fn
        self._weights = {n: w.detach() for n, w in trainable_parameters(self._model).items()}
        self._gradient = meta.LossGradient(self._model, self._loss_fn)
        payload = from_bytes(observation.payload)[0]
        device = next(iter(self._weights.values())).device
        self.channel = observation.channel.stand_in({n: t.to(device) for n, t in payload.items()})

    def __call__(self, examples: Examples) -> Params:
        return self._mean([self.channel(self._local(own)) for own in self._split(examples)])

    def unsent(self, examples: Examples) -> Params:
        """The update before any defence or compression."""
        return self._mean([self._local(own) for own in self._split(examples)])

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
        if counts is None:
            return [examples]
        ends = zip(counts, accumulate(counts), strict=True)
        return [examples.subset(slice(end - count, end)) for count, end in ends]

    def _mean(self, updates: list[Params]) -> Params:
        counts = self._observation.clients
        if counts is None:
            return updates[0]
        total = {name: counts[0] / sum(counts) * tensor for name, tensor in updates[0].items()}
        for count, update in zip(counts[1:], updates[1:], strict=True):
            total = {n: t.add(update[n], alpha=count / sum(counts)) for n, t in total.items()}
        return total


def approximations(observation: Observation) -> list[str]:
    """Sentences on why even the true data would not replay to the observed update."""
    reasons = list(observation.caveats)
    if any(drops_out(m) or _holds_dropout_rate(m) for m in observation.model.modules()):
        reasons.append("The client's dropout masks are unknown.")
    elif _is_random(observation):
        reasons.append("The model draws random numbers, as for dropout. The client's are unknown.")
    if (training := observation.training) is not None:
        name = training.optimizer.optimizer
        if not OPTIMIZERS[name].exact_twin:
            reasons.append(f"The replay of {name} leaves out the rounding of its 8-bit state.")
        if isinstance(training.rule, DPSGD):
            reasons.append("DP-SGD's sampled batches and its noise are unknown.")
    return reasons


def steady(model: nn.Module) -> nn.Module:
    """Turns off all that is random in `model`. Each normalisation layer keeps its own mode."""
    for module in model.modules():
        module.training &= isinstance(module, _NormBase)
    return model


def drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return module.training and module.dropout > 0
    return isinstance(module, _DropoutNd) and module.training and module.p > 0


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
    generator = torch.default_generator
    with borrowed_torch_generator(0, like.device), suppress(RuntimeError, ValueError):
        if like.is_cuda:
            generator = torch.cuda.default_generators[like.device.index]
        batch = observation.inputs.normalise(torch.rand(2, *observation.inputs.shape).to(like))
        before = generator.get_state()
        copy_model(observation.model)(batch)
        return not torch.equal(generator.get_state(), before)
    return False
