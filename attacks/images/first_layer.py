"""The linear layer that takes the image itself, where a model has one."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import InputError
from harness.inputs import ImageInput
from harness.observation import Observation

from .gradients import mean_gradient
from .head import parameter_names, trace


class FirstLayer:
    """Raises `InputError` unless the update covers such a layer's weight and bias.

    The model may scale and shift each pixel before it. Tensors are doubles on the CPU.

    Attributes:
        weights: The layer's weight, with its bias as a last column.
        gradient: The same of the mean gradient, `errors^T [features, 1]` summed over the images.
    """

    def __init__(self, observation: Observation, inputs: ImageInput) -> None:
        self._inputs = inputs
        self._like = next(observation.model.parameters())
        self._model = copy.deepcopy(observation.model).eval()
        probe = torch.rand(3, *inputs.shape)
        probe[0], probe[1] = 0, 1
        for call in trace(self._model, inputs.normalise(probe.to(self._like)))[0]:
            if isinstance(call.layer, nn.Linear) and call.layer.in_features == probe[0].numel():
                if call.input.numel() != probe.numel():
                    continue
                black, white, other = call.input.detach().reshape(3, -1).double().cpu()
                self._offset, self._gain = black, white - black
                if torch.allclose(self.pixels(other[None]), probe[2:].double(), atol=1e-3):
                    break
        else:
            raise InputError("No linear layer of this model takes the image itself.")
        self._name = call.name
        names = [
            n for n in parameter_names(self._model, call.name) if n and n in observation.update
        ]
        if len(names) < 2:
            raise InputError(f"The update does not hold both a weight and a bias of {call.name!r}.")
        self.weights, self.gradient = (
            torch.column_stack(tuple(parts)).detach().double().cpu()
            for parts in (
                [self._model.get_parameter(name) for name in names],
                [mean_gradient(observation, n, inputs.count, observation.update) for n in names],
            )
        )
        if not self.gradient[:, -1].any():
            raise InputError(f"The update of the bias of {call.name!r} is all zeros.")

    def pixels(self, features: Tensor) -> Tensor:
        return ((features - self._offset) / self._gain).view(-1, *self._inputs.shape)

    @torch.enable_grad()
    def backward_at(self, pixels: Tensor) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The model's output, and a function from a loss of it to the errors at this layer's."""
        calls, output = trace(self._model, self._inputs.normalise(pixels.to(self._like)))
        start = next(call.output for call in calls if call.name == self._name)

        def errors(loss: Tensor) -> Tensor:
            (back,) = torch.autograd.grad(loss, start, retain_graph=True, materialize_grads=True)
            return back.reshape(len(pixels), -1).double().cpu()

        return output, errors

    @torch.enable_grad()
    def closed_units(self, pixels: Tensor) -> Tensor:
        """For each image, the units through which no gradient passes, as behind a closed ReLU."""
        output, backward = self.backward_at(pixels)
        return backward(_random_loss(output)) == 0


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, dict):
        output = list(output.values())
    if isinstance(output, list | tuple):
        return [tensor for part in output for tensor in _tensors(part)]
    return [output] if isinstance(output, Tensor) and output.is_floating_point() else []


def _random_loss(output: Any) -> Tensor:
    return torch.stack([(t * torch.randn_like(t)).sum() for t in _tensors(output)]).sum()
