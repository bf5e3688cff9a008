"""Each example's gradient at each dense or convolutional layer, as errors and inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.core.errors import InputError
from meta.internals.pytree import tree_map_only
from meta.params import Batch, LossFunction

_LAYERS = F.linear, F.conv1d, F.conv2d, F.conv3d
_ARGUMENTS = "input", "weight", "bias", "stride", "padding", "dilation", "groups"
_OF_ADDMM = "bias", "input", "weight"


@dataclass(frozen=True, eq=False)
class Factors:
    """An example's gradient by a weight is `errors^T inputs`, up to a positive factor.

    Both have the shape (groups, examples, rows, width), with one row for a dense layer on vectors.
    Where the layer has a `bias`, which names it, the inputs end in a column for that. A weight that
    `is_transposed` has a row for each input, as in GPT-2.
    """

    errors: Tensor
    inputs: Tensor
    bias: str | None
    is_transposed: bool = False


@dataclass(frozen=True, eq=False)
class _Call:
    weight: str
    bias: str | None
    arguments: dict[str, Any]
    output: Tensor
    is_transposed: bool

    def rows(self, errors: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The errors and the inputs at every position."""
        inputs, groups = self.arguments["input"], self.arguments.get("groups", 1)
        if self.arguments["weight"].dim() > 2:
            inputs, errors = _patches(self.arguments), errors.movedim(1, -1)
        errors, inputs = (
            t.float().reshape(count, -1, groups, t.shape[-1] // groups).movedim(2, 0)
            for t in (errors, inputs)
        )
        return errors, inputs


class Trace(TorchFunctionMode):
    """One forward pass. A layer is any linear map or convolution that takes a trained weight.

    So it is found whatever module calls it, and one whose weight is computed is left out.
    """

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self._names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
        self._calls: list[_Call] = []
        inputs, self._targets = batch
        is_text = isinstance(inputs, Tensor) and not inputs.is_floating_point()
        self._tokens = inputs.numel() if is_text else None
        try:
            with self, torch.enable_grad():
                self._outputs = model(inputs)
        except (RuntimeError, TypeError, IndexError) as error:
            raise InputError(f"The model fails on these examples: {error}") from error

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        is_transposed = func is torch.addmm and len(args) == len(_OF_ADDMM)
        if func not in _LAYERS and not is_transposed:
            return output
        names = _OF_ADDMM if is_transposed else _ARGUMENTS
        given = dict(zip(names, args, strict=False)) | (kwargs or {})
        name = self._names.get(id(given["weight"]))
        if name is None or given["weight"].dim() < 2 or not output.requires_grad:
            return output
        given["input"] = given["input"].detach().to_dense()
        bias = self._names.get(id(given.get("bias")))
        self._calls.append(_Call(name, bias, given, output, is_transposed))
        return output.clone()  # An in-place activation may follow.

    def keeps_examples_apart(self) -> bool:
        """Whether every layer has the examples along its first dimension.

        GPT-2's layers take the tokens of one text after another along it.
        """
        return all(
            len(call.output) == len(self._targets)
            or (call.is_transposed and len(call.output) == self._tokens)
            for call in self._calls
        )

    def numbers(self) -> int:
        """About how many are held at once by `factors`."""
        unfolded = (
            c.output.numel() // len(c.arguments["weight"]) * c.arguments["weight"][0].numel()
            for c in self._calls
        )
        return 4 * sum(call.output.numel() for call in self._calls) + max(unfolded, default=0)

    def factors(
        self, loss_fn: LossFunction, each_position: bool = False
    ) -> Iterator[tuple[str, Factors]]:
        """By the name of each weight, one at a time. `each_position` keeps the rows as they are."""
        if not self._calls:
            return
        outputs = [call.output for call in self._calls]
        with torch.enable_grad():
            errors = torch.autograd.grad(self._loss(loss_fn), outputs, materialize_grads=True)
        if not all(error.sum().isfinite() for error in errors):
            raise InputError("The model's gradient on these examples holds NaN or infinity.")
        for name, last in {call.weight: call for call in self._calls}.items():
            own = [
                call.rows(error, len(self._targets))
                for call, error in zip(self._calls, errors, strict=True)
                if (call.weight, call.bias) == (name, last.bias)
            ]
            rows = own[0] if len(own) == 1 else [torch.cat(t, 2) for t in zip(*own, strict=True)]
            shaped = _with_bias if each_position else _with_fewest_rows
            factors = shaped(_of_size_one(rows[0]), rows[1], last.bias)
            yield name, replace(factors, is_transposed=last.is_transposed)

    def _loss(self, loss_fn: LossFunction) -> Tensor:
        """In float32, a softmax rounds the error of a confident example away."""
        wide = tree_map_only(Tensor, _doubled, self._outputs)
        # A loss may hold float32 tensors of its own, such as class weights.
        with suppress(RuntimeError, IndexError, ValueError):
            return loss_fn(wide, _doubled(self._targets))
        try:
            return loss_fn(self._outputs, self._targets)
        except (RuntimeError, IndexError, ValueError) as error:
            raise InputError(f"The client's loss refuses these targets: {error}") from error


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _with_bias(errors: Tensor, inputs: Tensor, bias: str | None) -> Factors:
    return Factors(errors, F.pad(inputs, (0, 1), value=1) if bias else inputs, bias)


def _with_fewest_rows(errors: Tensor, inputs: Tensor, bias: str | None) -> Factors:
    """With more positions than units, the gradient's own rows stand for the inputs."""
    groups, count, positions, units = errors.shape
    if positions <= units:
        return _with_bias(errors, inputs, bias)
    gradient = errors.mT @ inputs
    if bias:
        gradient = torch.cat([gradient, errors.sum(2)[..., None]], 3)
    identity = torch.eye(units, device=errors.device).expand(groups, count, -1, -1)
    return Factors(identity, _of_size_one(gradient), bias)


def _of_size_one(tensor: Tensor) -> Tensor:
    largest = tensor.abs().amax((0, 2, 3), keepdim=True)
    return tensor / largest.where(largest > 0, 1)


def _patches(arguments: dict[str, Any]) -> Tensor:
    """What a convolution's filters meet, in the shape (examples, positions, numbers)."""
    inputs, kernel = arguments["input"], arguments["weight"].shape[2:]

    def each(name: str, default: int) -> list[int]:
        return torch.tensor(arguments.get(name, default)).expand(len(kernel)).tolist()

    strides, dilations = each("stride", 1), each("dilation", 1)
    spans = [(size - 1) * gap for size, gap in zip(kernel, dilations, strict=True)]
    if isinstance(padding := arguments.get("padding"), str):
        totals = [span * (padding == "same") for span in spans]
    else:
        totals = [2 * side for side in each("padding", 0)]
    inputs = F.pad(inputs, [n for total in totals[::-1] for n in (total // 2, (total + 1) // 2)])
    for axis, (span, stride, gap) in enumerate(zip(spans, strides, dilations, strict=True)):
        inputs = inputs.unfold(2 + axis, span + 1, stride)[..., ::gap]
    # With the positions last, the copy runs along the rows of the image.
    axes = range(2, 2 + len(kernel))
    inputs = inputs.permute(0, 1, *(axis + len(kernel) for axis in axes), *axes)
    return inputs.reshape(len(inputs), inputs.shape[1] * kernel.numel(), -1).mT
