"""Read the labels out of the classifier head's update.

Under cross-entropy, the gradient of the head's bias is the mean prediction minus each class's share
of the labels (Zhao et al., "iDLG", 2020; Wainakh et al., "User-Level Label Leakage from Gradients",
2022). The rows of the weight's gradient hold the same, times the features. An attacker who can
estimate the mean prediction can therefore solve for the shares.

- For one image, its class is the only one with a negative gradient.
- For a batch, the mean prediction is estimated on made-up images, and the shares are rounded to
  counts. The order of the labels is not read.
- For several steps of SGD, the learning rate, momentum, weight decay and FedProx's pull are undone.
  Predictions are averaged along the line from the starting to the final weights.
- With no bias, an adaptive optimizer, a defence or compression, no formula is exact. The attacker
  sends four made-up clients through the same training and channel, and keeps the way of reading
  that did best on them.
- On a trained model, a negative entry in a class's row proves that the class is present, and the
  counts favour such classes.

When a model predicts an example correctly, the prediction and the label are nearly equal, so their
difference leaves little trace. A trained model therefore hides the counts of a large batch. So do
steps that move the predictions far, as with BatchNorm in train mode on tiny batches.

The head is the linear layer or 1x1 convolution whose output becomes the logits. It is found by
following derivatives back from the model's output, so its name and position do not matter, and
averaging, a temperature or a log-softmax may follow it. A layer whose weight is computed, as under
`weight_norm`, `spectral_norm`, `prune` or `parametrize`, never counts as the head or as the closed
form's layer. If the update has no head, gradient matching searches for the labels with the images.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from harness.channel.messages import joined, parted
from harness.channel.payload import fingerprint
from harness.core.errors import InputError, MissingExtraError
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.examples import ImageExamples
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.training.local import LocalTraining
from harness.training.optimizers import OptimizerConfig
from meta import Params

from ..distortion import distortion_of
from ..replay import BareReplay
from ..stand_in import undone_over_steps
from ..steps import is_linear, step_count
from .gradients import mean_gradient, rounding_error, unshifted_update
from .head import Head, find_head
from .targets import is_cross_entropy

_PROBE_VALUES = 64 * 3 * 32 * 32
_REHEARSALS = 4
_TRUST = 0.75
"""A trained model's own bias towards some classes is in the reading too, so it counts less."""


def recover_labels(observation: Observation, inputs: ImageInput) -> Tensor:
    """The batch's labels, sorted. Raises `InputError` where the update cannot be read for them."""
    observation = undone_over_steps(observation)
    head = find_head(observation.model, inputs)
    if head is None:
        raise InputError("The labels cannot be read: no linear layer makes the model's logits.")
    like = next(observation.model.parameters())
    if not is_cross_entropy(observation.loss_fn, head.classes, like):
        raise InputError("The labels cannot be read: the loss is not cross-entropy.")
    if not any(observation.update[n].any() for n in observation.update.keys() & _names(head)):
        raise InputError(f"The labels cannot be read: the update leaves out {head.weight!r}.")
    with borrowed_torch_generator(0, like.device), torch.no_grad():
        counts = _Reader(observation, inputs, head).counts()
    return torch.arange(head.classes).repeat_interleave(counts).to(like.device)


def _names(head: Head) -> set[str]:
    return {head.weight, head.bias or head.weight}


@dataclass(frozen=True, eq=False)
class _Evidence:
    """One update's head, as a value for each class.

    Attributes:
        prediction: The estimated mean prediction.
        readings: Estimates of that less the labels' frequencies, from the bias and the weight.
    """

    prediction: Tensor
    readings: dict[str, Tensor]


class _Reader:
    def __init__(self, observation: Observation, inputs: ImageInput, head: Head) -> None:
        self.observation, self.inputs, self.head = observation, inputs, head
        self.count, self.update = inputs.count, unshifted_update(observation)
        self.like = next(observation.model.parameters())
        size = max(4, min(64, _PROBE_VALUES // torch.Size(inputs.shape).numel()))
        self.probe = inputs.normalise(made_up_images(size, inputs).to(self.like))
        self.predictions, self.features = self._forward({}, 0)

    def counts(self) -> Tensor:
        evidence = self._evidence(self.update)
        if self.count == 1:
            return self._single(evidence)
        least = self._certain_counts(evidence)
        if self._is_trained():
            return self._counts_when_trained(evidence, least)
        if self._is_clean() and "bias" in evidence.readings:
            return _rounded(evidence.prediction - evidence.readings["bias"], self.count, least)
        return self._best_in_rehearsal()(evidence, least)

    def _is_clean(self) -> bool:
        """Whether the message is the gradients' weighted sum, with nothing lost or added."""
        return is_linear(self.observation) and distortion_of(self.observation).exact

    def _is_trained(self) -> bool:
        """Whether predictions depend on the image so much that made-up ones say nothing of them."""
        spread = (self.predictions - self.predictions.mean(0)).abs().sum(1).mean() / 2
        return bool(spread > 0.3)

    def _forward(self, update: Params, along: float) -> tuple[Tensor, Tensor]:
        """Predictions and head features of the probe, the fraction `along` into `update`."""
        model = copy_model(self.observation.model)
        for name, change in update.items():
            model.get_parameter(name).sub_(along * change)
        taken: list[Tensor] = []
        model.get_submodule(self.head.name).register_forward_hook(
            lambda _, args, kwargs, out: taken.append((*args, *kwargs.values())[0]),
            with_kwargs=True,
        )
        predictions = model(self.probe).double().softmax(1)
        return predictions.cpu(), self.head.features(taken[-1]).double().cpu()

    def _gradient(self, name: str, update: Params) -> Tensor:
        mean = mean_gradient(self.observation, name, self.count, update)
        return mean.reshape(self.head.classes, -1).cpu() / self.head.scale

    def _evidence(self, update: Params) -> _Evidence:
        readings = {}
        if self.head.bias is not None and self.head.bias in update:
            readings["bias"] = self._gradient(self.head.bias, update)[:, 0]
        if self.head.weight in update:
            typical = self.features.mean(0)
            rows = self._gradient(self.head.weight, update)
            readings["weight"] = rows @ typical / typical.square().sum().clamp(min=1e-30)
        # Later steps predict from weights that have moved, taken here to lie on a straight line.
        steps = step_count(self.observation)
        points = min(steps, 4)
        places = [((at + 0.5) * steps / points - 0.5) / steps for at in range(points)]
        along = [self._forward(update, s)[0] if s else self.predictions for s in places]
        return _Evidence(torch.cat(along).mean(0), readings)

    def _single(self, evidence: _Evidence) -> Tensor:
        """The one class whose reading is negative, or whose row opposes all the others."""
        readings = evidence.readings
        if "weight" not in readings or ("bias" in readings and self._is_clean()):
            scores = readings["bias"]
        elif self.features.min() >= 0:
            scores = readings["weight"] + readings.get("bias", 0) / (
                self.features.mean(0).square().sum().clamp(min=1e-30)
            )
        elif "bias" in readings:
            scores = readings["bias"]
        else:
            rows = self._gradient(self.head.weight, self.update)
            scores = -rows.norm(dim=1) if len(rows) > 2 else readings["weight"]
        return nn.functional.one_hot(scores.argmin(), self.head.classes)

    def _certain_counts(self, evidence: _Evidence) -> Tensor:
        """Lower bounds. Only its own images can make a class's gradient negative."""
        seen, head = self.observation, self.head
        least = torch.zeros(head.classes, dtype=torch.long)
        if not self._is_clean() or (seen.training and seen.training.rule.parts > 1):
            return least
        for name in seen.update.keys() & _names(head):
            if name == head.bias or self.features.min() >= 0:
                floor = 4 * rounding_error(seen, name, self.count) / head.scale
                least |= (self._gradient(name, self.update) < -floor).any(1)
        if "bias" in evidence.readings and step_count(seen) == 1:
            least = least.maximum((-self.count * evidence.readings["bias"] - 0.01).ceil().long())
        return least if least.sum() <= self.count else torch.zeros_like(least)

    def _counts_when_trained(self, evidence: _Evidence, least: Tensor) -> Tensor:
        """Right predictions cancel their labels, so the counts lean on the classes that show."""
        preferred = "bias" if self._is_clean() else "weight"
        reading = evidence.readings.get(preferred, next(iter(evidence.readings.values())))
        if not self._is_clean():
            reading = reading / reading.norm().clamp(min=1e-30) / (2 * self.count**0.5)
        present = (least > 0).double() if least.any() else torch.ones_like(reading)
        return _rounded(present / present.sum() - _TRUST * reading * present, self.count, least)

    def _best_in_rehearsal(self) -> Callable[[_Evidence, Tensor], Tensor]:
        """The way of reading that does best on made-up clients, with this training and channel."""
        trials = [self._rehearsal() for _ in range(_REHEARSALS)]
        ways = []
        for key in trials[0][0].readings:
            read = torch.cat([evidence.readings[key] for evidence, _ in trials])
            meant = torch.cat([evidence.prediction - n / self.count for evidence, n in trials])
            fitted = float(meant.norm() / read.norm().clamp(min=1e-30))
            for gains in ([1.0], (fitted * torch.logspace(-0.6, 0.6, 61)).tolist(), [fitted]):
                ways.append(partial(_closest_counts, key, gains, self.count))
        nothing = torch.zeros(self.head.classes, dtype=torch.long)
        return max(
            ways, key=lambda way: sum(int(way(e, nothing).minimum(n).sum()) for e, n in trials)
        )

    def _rehearsal(self) -> tuple[_Evidence, Tensor]:
        seen = self.observation
        labels = torch.randint(self.head.classes, (self.count,))
        pixels = made_up_images(self.count, self.inputs).to(self.like)
        examples = ImageExamples(pixels, labels.to(pixels.device), self.inputs)
        one_gradient = LocalTraining(optimizer=OptimizerConfig(learning_rate=1), batch_size=None)
        training, start = seen.training or one_gradient, trainable_parameters(seen.model)
        update, defences = None, seen.channel.defences
        if seen.clients is None:
            # The real optimizer, where it is installed: a replay leaves out DP-SGD's noise.
            with suppress(MissingExtraError):
                model = copy_model(seen.model)
                training.run(model, examples, secret=torch.default_generator, defences=defences)
                update = {name: start[name] - model.get_parameter(name) for name in start}
        update = joined(update or BareReplay(seen).unsent(examples), seen.extras)
        origin = fingerprint(start)
        sent, _ = seen.channel.send(update, origin=origin, seed=int(torch.randint(2**31, ())))
        received = seen.channel.receive(sent, origin=origin, like=update)
        received = parted(received, start)[0]
        evidence = self._evidence({name: t.to(self.like.device) for name, t in received.items()})
        return evidence, labels.bincount(minlength=self.head.classes)


def _closest_counts(
    key: str, gains: list[float], count: int, evidence: _Evidence, least: Tensor
) -> Tensor:
    """Of the counts that each gain gives, those whose gradient is most like the reading."""
    reading = evidence.readings[key] - evidence.readings[key].mean()
    options = torch.stack(
        [_rounded(evidence.prediction - g * reading, count, least) for g in gains]
    )
    implied = evidence.prediction - options / count
    return options[torch.cosine_similarity(implied, reading[None], eps=1e-30).argmax()]


def _rounded(frequencies: Tensor, count: int, least: Tensor) -> Tensor:
    """The counts of `least` or more, nearest to `count * frequencies`, that sum to `count`."""
    spare = count - int(least.sum())
    wishes = (count * frequencies.nan_to_num(0, 0, 0) - least)[:, None] - torch.arange(
        max(spare, 1)
    )
    granted = wishes.flatten().topk(spare).indices // wishes.shape[1]
    return least + granted.bincount(minlength=len(frequencies))


def made_up_images(count: int, inputs: ImageInput) -> Tensor:
    """Noise with about a photograph's spectrum, contrast and correlated channels."""
    channels, *size = inputs.shape
    images = torch.full((count, *inputs.shape), 0.47)
    for octave in range(max(size).bit_length()):
        side = 2**octave
        layer = torch.randn(count, 1, side, side) + 0.4 * torch.randn(count, channels, side, side)
        images += 0.13 * 0.85**octave * interpolate(layer, size, mode="bilinear")
    return images.clamp(0, 1)
