"""Find the classifier head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.inputs import ImageInput
from harness.models.copying import copy_model

from ..replay import check_replayable


@dataclass(frozen=True)
class Head:
    """The layer that makes the logits.

    Attributes:
        name: Its name among the model's modules.
        weight: The name of its weight among the model's parameters.
        bias: The same for its bias, if it has one.
        classes: How many logits it makes.
        scale: What the model multiplies them by, such as 1 / temperature.
    """

    name: str
    weight: str
    bias: str | None
    classes: int
    scale: float = 1.0

    def features(self, layer_input: Tensor) -> Tensor:
        """The layer's input as a row for each image. A convolution's positions are averaged."""
        return layer_input.flatten(2).mean(2) if layer_input.dim() == 4 else layer_input.flatten(1)


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a linear or convolutional layer."""

    name: str
    layer: nn.Linear | nn.Conv2d
    input: Tensor
    output: Tensor

    @torch.enable_grad()
    def is_plain(self) -> bool:
        """Whether the weight's gradient is `errors^T inputs`: a subclass may rescale or mask it."""
        layer: Any = self.layer
        taken = self.input.detach()
        base: Any = nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d
        if type(layer).forward is base.forward:
            return True
        weight = layer.weight.requires_grad_()
        try:
            push = torch.rand_like(self.output)
            own, plain = (
                torch.autograd.grad(forward(layer, taken), weight, push)[0]
                for forward in (type(layer).forward, base.forward)
            )
        except (RuntimeError, TypeError):
            return False
        return bool((own - plain).norm() <= 1e-3 * plain.norm())


@torch.enable_grad()
def trace(model: nn.Module, batch: Tensor) -> tuple[list[Call], Any]:
    """The layers that a copy of `model` calls, in order, and its output, on autograd's tape."""
    check_replayable(model)
    model = copy_model(model).requires_grad_(False)
    calls: list[Call] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d):

            def record(layer: Any, args: Any, kwargs: Any, out: Tensor, name: str = name) -> Tensor:
                calls.append(Call(name, layer, (*args, *kwargs.values())[0], out))
                return out.clone()  # An in-place activation may follow.

            module.register_forward_hook(record, with_kwargs=True)
    try:
        return calls, model(batch.detach().requires_grad_().clone())
    except (RuntimeError, ValueError) as error:
        shape = tuple(batch.shape[1:])
        raise InputError(f"The model fails on images of shape {shape}: {error}") from error


def parameter_names(model: nn.Module, layer: str) -> tuple[str | None, str | None]:
    """The names of a layer's weight and bias. One that it lacks, or computes, is None."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    own = dict(model.get_submodule(layer).named_parameters(recurse=False))
    return names.get(id(own.get("weight"))), names.get(id(own.get("bias")))


@torch.enable_grad()
def find_head(model: nn.Module, inputs: ImageInput) -> Head | None:
    """The linear layer or 1x1 convolution whose output is the logits, or None if there is none.

    It is the last one that a change of the model's output passes back to unaltered. So averaging
    over positions, a temperature and a log-softmax may come after it, and names play no part.
    """
    like = next(model.parameters())
    with borrowed_torch_generator(0, like.device):
        calls, logits = trace(model, inputs.normalise(torch.rand(2, *inputs.shape).to(like)))
        if not isinstance(logits, Tensor) or logits.dim() != 2 or not logits.requires_grad:
            return None
        push = torch.randn_like(logits)
    push -= push.mean(1, keepdim=True)
    for call in reversed(calls):
        weight, bias = parameter_names(model, call.name)
        shape = call.layer.weight.shape
        if weight is None or shape[0] != logits.shape[1] or shape[2:].numel() != 1:
            continue
        if not call.output.requires_grad or len(call.output) != len(logits) or not call.is_plain():
            continue
        (back,) = torch.autograd.grad(
            logits, call.output, push, retain_graph=True, materialize_grads=True
        )
        back = back.flatten(2).sum(2) if isinstance(call.layer, nn.Conv2d) else back.flatten(1)
        if back.shape == push.shape:
            scale = float((back * push).sum() / push.square().sum())
            if scale > 0 and (back - scale * push).norm() < 0.02 * back.norm():
                return Head(call.name, weight, bias, shape[0], scale)
    return None
