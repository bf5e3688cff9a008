"""The received update as one gradient with a known noise level."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import meta
from harness.channel.payload import from_bytes
from harness.core.errors import InputError
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.training.local import proximal
from harness.training.optimizers import build_twin
from meta import Params

from ...derived import has_stand_in
from ...distortion import alters_training, channel_error, compression_error, rms

_LINEAR = ("sgd", "simple")
_MOST_STEPS = 10


@dataclass(frozen=True, eq=False)
class Steps:
    """Several full-batch steps of SGD, and the coefficient of each one's gradient in the update."""

    start: Params
    optimizer: meta.optim.Optimizer
    proximal_mu: float
    coefficients: list[float]


@dataclass(frozen=True, eq=False)
class Evidence:
    """What the update says, by parameter name.

    Attributes:
        gradient: The mean gradient of the client's steps, in float64, without weight decay.
        weights: Where a single gradient comes closest to that mean.
        noise: The standard deviation of an entry's error in `gradient`.
        omitted: That of an entry which the compressor left out.
        received: Which entries travelled, if not all did.
        scaled: The gradient is known only up to a positive factor.
        verifiable: Nothing known but dropout keeps the true graph from giving what arrived.
        steps: The client's steps, if they are known and few enough to follow one by one.
        distorted: Why the update is no sum of gradients, if it is none.
    """

    gradient: Params
    weights: Params
    noise: dict[str, float]
    omitted: dict[str, float]
    received: Params
    scaled: bool
    verifiable: bool
    steps: Steps | None = None
    distorted: str | None = None


def read_evidence(observation: Observation) -> Evidence:
    training, channel = observation.training, observation.channel
    start = {n: w.detach() for n, w in trainable_parameters(observation.model).items()}
    update = {name: tensor.double() for name, tensor in observation.update.items()}
    _check(observation.update)
    received, omitted = _undo_sparsifier(observation, update)
    noise = _channel_noise(observation)
    # A sparsifier's own gain has just been taken out.
    scaling = (
        channel.defences if _has_gains(observation) else (*channel.defences, channel.compressor)
    )
    scaled = any(stage.distortion().scaled for stage in scaling)
    verifiable = not any(noise.values())
    if training is None:
        return Evidence(update, start, noise, omitted, received, scaled, verifiable)

    steps = training.epochs
    is_plain = training.rule.distortion().exact and training.rule.parts == 1
    known = training.batch_size is None and is_plain
    scaled |= not known
    # Under SGD the update is linear in the weights and the gradients, so two runs describe it.
    decay = _update_for(observation, {n: w.double() for n, w in start.items()}, torch.zeros(steps))
    pulses = torch.eye(steps, dtype=torch.float64)
    unit = _update_for(observation, dict.fromkeys(start, 0 * pulses[0]), pulses)
    if not all(response.any() for response in unit.values()):
        raise InputError("The learning rate is 0, so the update says nothing of the data.")
    factor = _decay_factor(update, decay, received) if scaled else 1.0
    gradient, middle = {}, {}
    for name, weight in start.items():
        gain = float(unit[name].sum())
        gradient[name] = (update[name] - factor * decay[name] * received.get(name, 1)) / gain
        middle[name] = weight - (steps - 1) / (2 * steps) * update[name].to(weight)
        rounding = torch.finfo(weight.dtype).eps * rms(weight) * math.sqrt(steps)
        private = 0.0
        if _has_noisy_steps(observation) and weight.ndim == 2:
            private = float(gradient[name].abs().median()) * 1.48
        noise[name] = max(math.hypot(noise[name], rounding) / gain, private)
        omitted[name] /= gain
    linear = training.optimizer.optimizer in _LINEAR
    verifiable &= linear and is_plain
    followed = None
    if linear and known and 1 < steps <= _MOST_STEPS:
        response = max(unit.values(), key=lambda response: float(response.std()))
        optimizer = build_twin(observation.model, training.optimizer)
        coefficients = (response / response.sum()).tolist()
        followed = Steps(start, optimizer, training.proximal_mu, coefficients)
    if linear:
        return Evidence(gradient, middle, noise, omitted, received, scaled, verifiable, followed)
    reason = (
        f"The optimizer {training.optimizer.optimizer!r} rescales each entry of the gradient, and "
        "the graph attacks read an update as a sum of gradients. The words in use remain. The "
        "nodes are a rough guess, and a poor result is no evidence of privacy."
    )
    gradient = _without_idle_columns(observation, start, gradient)
    return Evidence(gradient, middle, noise, omitted, received, True, False, distorted=reason)


def _check(update: Params) -> None:
    for name, tensor in update.items():
        if tensor.dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"Graph attacks need float32 or float64 weights, and {name!r} is {tensor.dtype}."
            )
        if not tensor.isfinite().all():
            raise InputError(f"The update of {name!r} holds NaN or infinity.")
    if not any(tensor.any() for tensor in update.values()):
        raise InputError("The update is all zeros, so it says nothing of the data.")


def _has_noisy_steps(observation: Observation) -> bool:
    assert observation.training is not None
    within = observation.training.rule, *filter(alters_training, observation.channel.defences)
    return any(stage.distortion().noise for stage in within)


def _has_gains(observation: Observation) -> bool:
    """Whether the compressor's stand-in is a product with a mask, which shows sent zeros too."""
    channel = observation.channel
    own = channel.compressor.distortion()
    is_mask = own.masked and not (own.rounded or own.projected or own.unknown)
    return is_mask and channel.distortion().masked and has_stand_in(channel.compressor)


def _undo_sparsifier(observation: Observation, update: Params) -> tuple[Params, dict[str, float]]:
    """Takes the sparsifier's gain out of `update`. Gives its masks, and what it left out."""
    channel, omitted = observation.channel, dict.fromkeys(update, 0.0)
    distortion = channel.distortion()
    if not distortion.masked:
        return {}, omitted
    gains = {name: (tensor != 0).to(tensor) for name, tensor in update.items()}
    if _has_gains(observation):
        device = next(iter(update.values())).device
        payload = {n: t.to(device) for n, t in from_bytes(observation.payload)[0].items()}
        ones = {name: torch.ones_like(tensor) for name, tensor in update.items()}
        gains = channel.compressor.stand_in(payload)(ones)
    received = {name: gain != 0 for name, gain in gains.items()}
    for name, mask in received.items():
        update[name] = update[name] / gains[name].where(mask, 1)
        sent = update[name][mask].abs()
        if len(sent) and not mask.all():
            omitted[name] = float(sent.min()) / 2 if distortion.keeps_largest else rms(sent)
    return received, omitted


def _channel_noise(observation: Observation) -> dict[str, float]:
    channel = observation.channel
    added, whole = channel.distortion().noise, channel.distortion()
    decodes = any(defence.overrides("decode_update") for defence in channel.defences)
    if decodes and (added or whole.rounded or whole.projected):
        return channel_error(observation)
    if observation.training is not None:  # Noise within the steps is estimated from the update.
        added = math.hypot(
            *(d.distortion().noise for d in channel.defences if not alters_training(d))
        )
    own = channel.compressor.distortion()
    moves_entries = own.rounded or own.projected or own.unknown
    if moves_entries or (own.masked and not channel.distortion().masked):
        return {n: math.hypot(added, error) for n, error in compression_error(observation).items()}
    return dict.fromkeys(observation.update, added)


def _update_for(observation: Observation, start: Params, gradients: Tensor) -> Params:
    """The update of one step an epoch, were every parameter's gradients `gradients` in turn."""
    training = observation.training
    assert training is not None
    if training.optimizer.optimizer not in _LINEAR:
        # An adaptive optimizer's decay is not separable, and its steps are about the rate in size.
        size = training.optimizer.learning_rate * gradients.sum(0)
        return {name: 0 * weight + size for name, weight in start.items()}

    pull = proximal(training.proximal_mu, start)

    def rule(params: Params, gradient: Tensor) -> Params:
        return pull(params, dict.fromkeys(params, gradient))

    optimizer = build_twin(observation.model, training.optimizer)
    final = meta.adapt(rule, start, gradients, optimizer, differentiable=False)
    return {name: start[name] - final[name] for name in start}


def _without_idle_columns(observation: Observation, start: Params, gradient: Params) -> Params:
    """An adaptive optimizer's weight decay moves the weights of unused words as far as any."""
    training = observation.training
    assert training is not None

    pull = proximal(training.proximal_mu, start)

    def rule(params: Params, _: int) -> Params:
        return pull(params, {name: torch.zeros_like(weight) for name, weight in params.items()})

    optimizer = build_twin(observation.model, training.optimizer)
    final = meta.adapt(rule, start, range(training.epochs), optimizer, differentiable=False)
    cleaned = dict(gradient)
    for name, weight in start.items():
        if weight.ndim == 2:
            rest = (observation.update[name] - (weight - final[name])).abs().amax(0)
            cleaned[name] = gradient[name] * (rest > 0.01 * training.optimizer.learning_rate)
    return cleaned


def _decay_factor(update: Params, decay: Params, received: Params) -> float:
    """How much of the nominal decay the update holds: entries of unused words hold nothing else."""
    name = max(decay, key=lambda name: int(decay[name].count_nonzero()))
    usable = (decay[name] != 0) & received.get(name, True)
    return float((update[name] / decay[name])[usable].median()) if usable.any() else 0.0
