"""The linear layer that takes an example itself, where a model has one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.models.copying import copy_model
from harness.observation import Observation

from ..images.gradients import mean_gradient, unshifted_update
from ..images.head import parameter_names, trace
from ..replay import without_randomness
from .domain import Domain


class FirstLayer:
    """Raises `InputError` unless the update covers such a layer's weight and bias.

    The model may scale and shift each value before it. Tensors are doubles on the CPU.

    Attributes:
        names: Of the layer's weight and bias.
        weights: The layer's weight, with its bias as a last column.
        gradient: The same of the mean gradient, `errors^T [features, 1]` summed over the examples.
    """

    def __init__(self, observation: Observation, domain: Domain) -> None:
        shape = domain.inputs.example_shape
        no_such_layer = f"No linear layer of this model takes the {domain.inputs.noun} itself."
        linear = (m for m in observation.model.modules() if isinstance(m, nn.Linear))
        if not any(layer.in_features == math.prod(shape) for layer in linear):
            raise InputError(no_such_layer)
        domain.check_size(observation)
        self.domain = domain
        self._like = next(observation.model.parameters())
        self._model = without_randomness(copy_model(observation.model))
        # In two batches, since train-mode BatchNorm scales each batch in its own way.
        ends, others = torch.zeros(2, *shape), torch.rand(2, *shape)
        ends[1] = 1
        calls = (
            trace(self._model, domain.model_inputs(t.to(self._like)))[0] for t in (ends, others)
        )
        for call, again in zip(*calls, strict=False):
            if not isinstance(call.layer, nn.Linear) or call.layer.in_features != ends[0].numel():
                continue
            if call.input.numel() == again.input.numel() == ends.numel():
                taken = torch.cat([call.input, again.input]).detach().reshape(4, -1).double().cpu()
                self._offset, self._gain = taken[0], taken[1] - taken[0]
                if torch.allclose(self.values(taken[2:]), others.double(), atol=1e-3):
                    break
        else:
            raise InputError(no_such_layer)
        self._name = call.name
        names = [
            n for n in parameter_names(self._model, call.name) if n and n in observation.update
        ]
        if len(names) < 2 or not call.is_plain():
            raise InputError(
                f"The update does not hold both a weight and a bias of {call.name!r}, or the layer "
                "computes its weight from others."
            )
        self.names, update = names, unshifted_update(observation)
        self.weights, self.gradient = (
            torch.column_stack(tuple(parts)).detach().double().cpu()
            for parts in (
                [self._model.get_parameter(name) for name in names],
                [mean_gradient(observation, n, domain.count, update) for n in names],
            )
        )
        if not self.gradient[:, -1].any():
            raise InputError(f"The update of the bias of {call.name!r} is all zeros.")

    def values(self, features: Tensor) -> Tensor:
        return ((features - self._offset) / self._gain).view(-1, *self.domain.inputs.example_shape)

    @torch.enable_grad()
    def backward_at(self, values: Tensor) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The model's output, and a function from a loss of it to the errors at this layer's."""
        calls, output = trace(self._model, self.domain.model_inputs(values.to(self._like)))
        start = next(call.output for call in calls if call.name == self._name)

        def errors(loss: Tensor) -> Tensor:
            (back,) = torch.autograd.grad(loss, start, retain_graph=True, materialize_grads=True)
            return back.reshape(len(values), -1).double().cpu()

        return output, errors

    @torch.enable_grad()
    def closed_units(self, values: Tensor) -> Tensor:
        """For each example, the units through which no gradient passes, as behind a closed ReLU."""
        output, backward = self.backward_at(values)
        return backward(_random_loss(output)) == 0


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors(part)]
    return [output] if isinstance(output, Tensor) and output.is_floating_point() else []


def _random_loss(output: Any) -> Tensor:
    return torch.stack([(t * torch.randn_like(t)).sum() for t in _tensors(output)]).sum()
