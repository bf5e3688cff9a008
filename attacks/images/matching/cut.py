"""Match only the layers before a model's private noise.

All that follows a layer reaches the earlier ones through the errors at its output alone. So with
those errors free, the earlier layers' update can be replayed exactly, whatever was drawn.

Scheliga, Mäder and Seeland, "Privacy Preserving Federated Learning with Convolutional Variational
Bottlenecks", 2023, also leave out the gradients that the noise touches.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.inputs import ImageInput
from harness.models.state import trainable_parameters
from harness.observation import Observation

from ...client_code import is_differentiable
from ...replay import without_randomness
from ..errors import heads_of, joined, linear_loss
from ..head import parameter_names, trace
from .problem import Problem
from .working_model import working_copy

_MOST_OUTPUTS = 1000
"""Solving for the errors at the model's outputs takes a backward pass for each."""


@dataclass(frozen=True)
class Cut:
    """The last dense layer before the noise, and the tensors that act only through it."""

    layer: str
    tensors: frozenset[str]


@torch.enable_grad()
def find_cut(observation: Observation) -> Cut | None:
    """Found by running the model under two seeds."""
    inputs, model = observation.inputs, working_copy(observation.model, lean=False)
    if not isinstance(inputs, ImageInput):
        return None
    like = next(model.parameters())
    batch = inputs.normalise(torch.rand(2, *inputs.shape).to(like))
    runs = []
    for seed in (0, 1):
        with borrowed_torch_generator(seed, like.device):
            runs.append(trace(model, batch)[0])
    is_same = [a.output.equal(b.output) for a, b in zip(*runs, strict=False)]
    if all(is_same) or not is_same[0]:
        return None
    call = runs[0][is_same.index(False) - 1]
    if not isinstance(call.layer, nn.Linear) or sum(c.name == call.name for c in runs[0]) > 1:
        return None
    with _severed(model, call.name) as (before, _):
        after = joined(heads_of(model(batch), len(batch)))
    tensors = _reaching(before[0], model) - _reaching(after, model)
    return Cut(call.name, frozenset(tensors)) if tensors else None


class CutProblem(Problem):
    """The model ends at the cut, and a guess holds the errors there."""

    why_unmatched = "they come after the model's private noise"

    def __init__(self, observation: Observation, cut: Cut) -> None:
        self._cut = cut
        self._whole: Problem = _Noiseless(observation)
        super().__init__(observation)
        # A trained model's errors differ widely in size, and all start at the same.
        self.error_step_factor = 1.0 if self._whole.has_constant_predictions else 2.5

    def _observe(self, observation: Observation) -> None:
        super()._observe(observation)
        self._whole = self._whole.smaller(observation)

    def working_model(self, lean: bool) -> nn.Module:
        model = super().working_model(lean)
        for name, weight in model.named_parameters():
            weight.requires_grad &= name in self._cut.tensors
        model.get_submodule(self._cut.layer).register_forward_hook(_stop)
        model.forward = partial(_until_stopped, model)
        return model

    @cached_property
    def labels(self) -> None:
        """None could stand for the errors at the cut."""
        return None

    @cached_property
    def is_classifier(self) -> bool:
        return False

    @cached_property
    def replays_errors(self) -> bool:
        if not self.runs_plug_ins:
            return True
        generator = torch.Generator().manual_seed(0)
        pixels, seen = self.noise(generator, 0.2), replace(self.observation, loss_fn=linear_loss)
        return is_differentiable(seen, self.model, pixels, self.starting_errors(pixels, generator))

    def starting_errors(self, pixels: Tensor, generator: torch.Generator) -> Tensor:
        """Random ones, among those that the columns of the layer's update are made of."""
        errors = super().starting_errors(pixels, generator)
        weight = parameter_names(self.model, self._cut.layer)[0]
        if weight not in self.observation.update or self.is_adaptive:
            return errors
        update = self.observation.update[weight].to(errors)
        span = torch.linalg.eigh(update.double() @ update.double().T)[1][:, -len(pixels) :]
        if len(span) != errors.shape[1]:
            return errors
        return nn.functional.normalize(errors @ (span @ span.T).to(errors), dim=1)

    @torch.enable_grad()
    def examples_behind(self, pixels: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """With the errors at the whole model's outputs that come nearest, by least squares."""
        whole = self._whole
        if sum(whole.head_widths) > _MOST_OUTPUTS:
            return pixels, whole.starting_errors(pixels, torch.Generator())
        with _severed(whole.model, self._cut.layer) as (_, after):
            outputs = joined(heads_of(whole.model(self.inputs.normalise(pixels)), len(pixels)))
        columns = [torch.autograd.grad(one.sum(), after, retain_graph=True)[0] for one in outputs.T]
        jacobians = torch.stack(columns, -1).flatten(1, -2).double().cpu()
        solved = torch.linalg.lstsq(jacobians, errors[..., None].double().cpu(), driver="gelsd")
        return whole.in_granted_order(pixels, solved.solution[..., 0].to(errors))

    def labels_for(self, pixels: Tensor, errors: Tensor, mismatch: float) -> Tensor | None:
        return self._whole.labels_for(pixels, errors, mismatch)


class _Noiseless(Problem):
    def working_model(self, lean: bool) -> nn.Module:
        return without_randomness(super().working_model(lean))


class _Stopped(Exception):
    """Carries the output of the layer at the cut."""


def _stop(_: nn.Module, __: Any, output: Tensor) -> None:
    raise _Stopped(output)


def _until_stopped(model: nn.Module, inputs: Tensor) -> Any:
    try:
        return type(model).forward(model, inputs)
    except _Stopped as stopped:
        return stopped.args[0]


@contextmanager
def _severed(model: nn.Module, layer: str) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """The layer's output, and the fresh leaf from which the rest of the model goes on."""
    before: list[Tensor] = []
    after: list[Tensor] = []

    def sever(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        before.append(output)
        after.append(output.detach().requires_grad_())
        return after[-1].clone()

    with model.get_submodule(layer).register_forward_hook(sever):
        yield before, after


def _reaching(output: Tensor, model: nn.Module) -> set[str]:
    """The trained tensors that `output` depends on."""
    weights = trainable_parameters(model)
    if not output.requires_grad:
        return set()
    grads = torch.autograd.grad(
        output.sum(), [*weights.values()], retain_graph=True, allow_unused=True
    )
    return {name for name, grad in zip(weights, grads, strict=True) if grad is not None}
