"""What one observation asks of matching: its size, and what a search may assume of it."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, one_hot
from torch.nn.utils.parametrize import ParametrizationList

from harness.channel.defences import TRAINING_STAGES
from harness.core.errors import InputError
from harness.modalities.images.inputs import ImageInput
from harness.observation import Observation
from meta import Params
from meta.internals import BatchNorm

from ...client_code import is_differentiable, passes_targets_on
from ...distortion import alters_training, compression_error, distortion_of, stages
from ...replay import approximations, known_differences
from ...steps import is_linear, step_count
from ..errors import errors_under, heads_of
from ..head_reading import HeadReading, read_head
from ..size import Footprint
from ..targets import explaining_targets, is_cross_entropy
from .labelling import has_parts, order_for, read_binary_labels, read_classes
from .metric import Metric
from .smoothness import has_kinks
from .working_model import working_copy

_CONSTANT_PREDICTIONS = 0.05
"""The most L1 distance between a prediction and the mean one."""


class Problem:
    """An observation that matching can attack.

    Attributes:
        steps: How many the client took. In a sum, the most that any client took.
        origin: The model that a search copies. Where one step stands for many, it has moved.
        model: The attacker's own copy.
        distortion: What the client's stages declare, together.
        sample: A batch of model inputs that says nothing of the data.
        classes: The width of the model's output, or 0 if that is not one matrix.
    """

    has_soft_labels = False
    is_matched_by_head = False
    needs_surrogate = False
    error_step_factor = 1.0
    why_unmatched = "they cost much and tell little"
    """Of the tensors that its working model leaves out."""

    def __init__(self, observation: Observation) -> None:
        if not isinstance(observation.inputs, ImageInput):
            raise InputError("Gradient matching rebuilds images, and this model takes none.")
        if not any(tensor.any() for tensor in observation.update.values()):
            raise InputError("The update is all zeros, so it says nothing of the data.")
        self.footprint = Footprint(observation, observation.inputs)
        self._observe(observation)
        self.distortion = distortion_of(observation)
        self.origin = observation.model
        self.model = self.working_model(lean=False)
        self._like = self.model.get_parameter(next(iter(observation.update))).detach()
        few = self.noise(torch.Generator().manual_seed(0), count=min(self.inputs.count, 2))
        self.sample = self.inputs.normalise(few)
        self.classes, self._layers, self._products = self._measure()

    def working_model(self, lean: bool) -> nn.Module:
        """A fresh copy to search on. Its trained tensors are those that are matched."""
        return working_copy(self.origin, lean)

    def metric(self, target: Params, statistics: Params, unmixers: Params) -> Metric:
        """The distance from those of the update's tensors and statistics that are matched."""
        return Metric(target, statistics, self.inputs.count, unmixers, self.prunes_gradients)

    @cached_property
    def solution(self) -> Tensor | None:
        """The pixels, where a closed form gives them."""
        return None

    @property
    def is_matched_by_position(self) -> bool:
        return False

    @property
    def has_independent_tensors(self) -> bool:
        """Whether freezing some tensors leaves the update of the others as it is."""
        return self.observation.training is None

    def smaller(self, observation: Observation) -> "Problem":
        """For the same model and update, but fewer steps or images. It copies no weights."""
        problem = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(problem)[name]
        problem._observe(observation)
        return problem

    def _observe(self, observation: Observation) -> None:
        assert isinstance(observation.inputs, ImageInput)
        self.observation, self.inputs = observation, observation.inputs
        self.counts = observation.clients or (self.inputs.count,)
        self.steps = step_count(observation)

    def noise(self, generator: torch.Generator, spread: float = 0.05, count: int = 0) -> Tensor:
        noise = torch.randn(count or self.inputs.count, *self.inputs.shape, generator=generator)
        return (0.5 + spread * noise).clamp(0, 1).to(self._like)

    @cached_property
    def labels(self) -> Tensor | None:
        """Granted, or else read from the head. None where they cannot be read."""
        seen = self.observation
        if seen.labels is not None:
            is_real = seen.labels.is_floating_point()
            return seen.labels.to(self._like) if is_real else seen.labels.to(self._like.device)
        labels = read_classes(seen, self.inputs)
        if labels is not None or self.inputs.count == 1 or self.is_adaptive:
            return labels
        pixels = self.noise(torch.Generator().manual_seed(0), spread=0.2)
        return read_binary_labels(seen, self.model, pixels) if self.head_widths == [1] else None

    @cached_property
    def head(self) -> HeadReading | None:
        """Each example's exact features and error, where they give the head's update back."""
        is_exact = self.is_classifier and self.has_one_error_each and self.may_be_reproducible
        # A sum does not say which client held an example, and these make that matter.
        needs_client = len(self.counts) > 1 and (self.steps > 1 or self.normalises_by_batch)
        if self.labels is None or not is_exact or needs_client:
            return None
        return read_head(self.observation, self.inputs, self.labels)

    @cached_property
    def is_classifier(self) -> bool:
        """Whether each example's error is its prediction less a one-hot label."""
        labels, loss_fn = self.observation.labels, self.observation.loss_fn
        if not (self.classes and is_cross_entropy(loss_fn, self.classes, self._like)):
            return False
        return labels is None or (labels.dim() == 1 and not labels.is_floating_point())

    @property
    def is_adaptive(self) -> bool:
        return not is_linear(self.observation)

    @property
    def normalises_by_batch(self) -> bool:
        norms = (m for m in self.model.modules() if isinstance(m, BatchNorm))
        return any(norm.training or norm.running_mean is None for norm in norms)

    @cached_property
    def may_be_reproducible(self) -> bool:
        """Whether nothing is known to keep the true data from replaying to the very update."""
        seen, declared = self.observation, self.distortion
        if declared.masked or declared.rounded or declared.projected or declared.noise:
            return False
        if seen.channel.compressor.distortion().unknown and any(compression_error(seen).values()):
            return False
        return not known_differences(seen)

    @property
    def is_reproducible(self) -> bool:
        """Whether the true data is known to replay to the very update."""
        return self.may_be_reproducible and not self.approximations

    @cached_property
    def approximations(self) -> tuple[str, ...]:
        reasons = approximations(self.observation)
        if (dtype := next(iter(self.observation.update.values())).dtype) != self._like.dtype:
            reasons.append(f"The replay in float32 leaves out the client's rounding to {dtype}.")
        return tuple(reasons)

    @cached_property
    def replays_labels(self) -> bool:
        """Whether a search can differentiate the client's whole round."""
        if not any(map(alters_training, stages(self.observation))):
            return True
        return self._probe is not None and is_differentiable(
            self.observation, self.model, *self._probe
        )

    @cached_property
    def replays_errors(self) -> bool:
        """Whether it can still do so with errors in place of the labels."""
        if not self.replays_labels or not any(map(alters_training, stages(self.observation))):
            return self.replays_labels
        assert self._probe is not None
        return passes_targets_on(self.observation, self.model, *self._probe, sum(self.head_widths))

    @cached_property
    def _probe(self) -> tuple[Tensor, Tensor] | None:
        """Made-up pixels, with any labels that the loss accepts."""
        generator = torch.Generator().manual_seed(0)
        pixels, labels = self.noise(generator, spread=0.2), self.labels
        if labels is None:
            labels = self.labels_for(pixels, self.starting_errors(pixels, generator), mismatch=1.0)
        return None if labels is None else (pixels, labels)

    @property
    def prunes_gradients(self) -> bool:
        """Whether a defence leaves entries out of each step's gradient."""
        defences = self.observation.channel.defences
        return any(d.overrides("defend_gradient") and d.distortion().masked for d in defences)

    @property
    def runs_plug_ins(self) -> bool:
        """Whether a replay runs code that is not known to take tensors in any memory layout."""
        seen = self.observation
        hooks = "decode_update", *TRAINING_STAGES
        return bool(seen.algorithm) or any(d.overrides(*hooks) for d in seen.channel.defences)

    @cached_property
    def head_widths(self) -> list[int]:
        with torch.no_grad():
            return [head[0].numel() for head in heads_of(self.model(self.sample), len(self.sample))]

    @cached_property
    def is_smooth(self) -> bool:
        """Whether the update is a smooth function of the pixels, and may be reproducible."""
        if self.is_adaptive or not self.may_be_reproducible:
            return False
        generator = torch.Generator().manual_seed(1)
        start, end = (self.noise(generator, spread=1.0, count=len(self.sample)) for _ in range(2))
        start, end = self.inputs.normalise(start), self.inputs.normalise(end)
        return not has_kinks(self.model, start, end, self.footprint.activations)

    @cached_property
    def has_constant_predictions(self) -> bool:
        """Whether a classifier predicts about the same for any image, as an untrained one does."""
        if not self.is_classifier:
            return False
        generator = torch.Generator().manual_seed(0)
        coarse = torch.rand(4, self.inputs.shape[0], 4, 4, generator=generator)
        pixels = interpolate(coarse, self.inputs.shape[1:], mode="bilinear").to(self._like)
        predictions = self._outputs(pixels).softmax(1)
        return bool((predictions - predictions.mean(0)).abs().sum(1).mean() < _CONSTANT_PREDICTIONS)

    @property
    def has_one_error_each(self) -> bool:
        """Whether each example enters one gradient, so that errors replay it exactly."""
        training = self.observation.training
        return training is None or training.epochs == training.rule.parts == 1

    @property
    def has_hidden_labels(self) -> bool:
        """Whether some examples only adapt the weights, so that the head does not show theirs."""
        seen = self.observation
        return has_parts(seen) and seen.labels is None and self.is_classifier

    def workload(self, replayed: bool) -> tuple[int, int]:
        """In one iteration: how often each image is passed, and how many gradients are taken."""
        training = self.observation.training
        if not replayed or training is None:
            return 1, len(self.counts) if replayed else 1
        repeats = training.rule.passes
        return training.epochs * repeats, self.steps * len(self.counts) * repeats

    def nominal_seconds(self, replayed: bool, count: int = 0) -> float:
        """Roughly one iteration on one core, from sizes alone, so that work repeats exactly."""
        passes, calls = self.workload(replayed)
        size = sum(tensor.numel() for tensor in self.observation.update.values())
        arithmetic = passes * (count or self.inputs.count) * self._products * 2e-10
        return 1e-3 + arithmetic + calls * (self._layers * 2e-4 + size * 1e-8)

    def starting_errors(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        """Errors that fit the labels, or random ones where those are unknown."""
        labels, width = self.labels, sum(self.head_widths)
        if labels is None:
            errors = torch.randn(len(pixels), width, generator=generator).to(pixels) / width**0.5
            return errors - errors.mean(1, keepdim=True) if self.is_classifier else errors
        if self.is_classifier:
            if labels.min() < 0 or labels.max() >= width:
                raise InputError(f"The labels must lie between 0 and {width - 1}.")
            # A trained model's predictions on noise say less than no prediction.
            return 1 / width - one_hot(labels.long(), width).to(pixels)
        outputs = self._outputs(pixels)
        try:
            return errors_under(self.observation.loss_fn, outputs, labels)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"The loss fails on the granted labels, {labels.dtype} of shape "
                f"{tuple(labels.shape)}: {error} Grant them as the client's loss took them."
            ) from error

    def examples_behind(self, pixels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """The client's own pixels and errors, given those that its model met."""
        return pixels, errors

    def in_granted_order(self, pixels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """Both, rearranged so that each image goes with the granted class that it suggests."""
        if self.observation.labels is None or self.labels is None or not self.is_classifier:
            return pixels, errors
        order = order_for(self.labels, errors)
        return pixels[order], errors[order]

    def labels_for(self, pixels: Tensor, errors: Tensor, mismatch: float) -> Tensor | None:
        """The granted labels, or the targets that explain `errors`, if the loss accepts any."""
        if self.observation.labels is not None:
            return self.labels
        if self.is_classifier:
            return errors.argmin(1)
        return explaining_targets(self.observation.loss_fn, self._outputs(pixels), errors, mismatch)

    @torch.no_grad()
    def _outputs(self, pixels: Tensor) -> Any:
        return self.model(self.inputs.normalise(pixels.contiguous()))

    @torch.no_grad()
    def _measure(self) -> tuple[int, int, float]:
        """`classes`, how many layers with weights run, and their products for one example."""
        products: list[float] = []

        def count(layer: nn.Module, _: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple) else output
            weights = list(layer.parameters(recurse=False))
            weights += [getattr(layer, name) for name in getattr(layer, "parametrizations", ())]
            for weight in weights:
                if weight.dim() > 1 and isinstance(first, Tensor):
                    products.append(first.numel() * weight[0].numel() / len(self.sample))

        # The output of a ParametrizationList is a weight.
        layers = (m for m in self.model.modules() if not isinstance(m, ParametrizationList))
        hooks = [layer.register_forward_hook(count) for layer in layers]
        try:
            outputs = self.model(self.sample)
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"The model cannot run on images of shape {self.inputs.shape}: {error}"
            ) from error
        for hook in hooks:
            hook.remove()
        is_logits = isinstance(outputs, Tensor) and outputs.dim() == 2
        return outputs.shape[1] if is_logits else 0, max(len(products), 1), sum(products)
