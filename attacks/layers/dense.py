"""The dense layers that take one row for each example, found by running the model."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator
from harness.models.copying import copy_model
from harness.observation import Observation
from meta.internals import pytree

from ..images.gradients import mean_gradient, unshifted_update
from ..images.head import Call, parameter_names, trace
from ..informed import may_be_masked
from ..replay import without_randomness
from ..steps import step_count
from .domain import Domain

_GAP = 0.03
"""Beside a typical column, what noise, rounding or undoing weight decay leaves of a hidden one."""
_BEYOND = 0.05
_DRAWS = 8


class DenseLayer:
    """Raises `InputError` unless the update covers the layer's weight and bias.

    Tensors are doubles on the CPU.

    Attributes:
        name: Among the model's modules.
        names: Of its weight and bias.
        weights: Its weight, with its bias as a last column.
        takes_examples: Whether its features are the example itself, scaled and shifted by value.
        has_zeros: Whether they are never negative and often zero, as after a ReLU.
        slopes: What each output is multiplied by on its way to a ReLU, if one follows.
        gates: If so, their product with `[features, 1]` is what that ReLU takes.
    """

    def __init__(self, probe: "_Probe", ends: Call, others: Call) -> None:
        self.name, self.domain, self._probe = ends.name, probe.domain, probe
        model, update = probe.model, probe.observation.update
        self.names = [n for n in parameter_names(model, self.name) if n and n in update]
        if len(self.names) < 2 or not ends.is_plain():
            raise InputError(
                f"The update does not hold both a weight and a bias of {self.name!r}, or the layer "
                "computes its weight from others."
            )
        if not update[self.names[1]].any():
            raise InputError(f"The update of the bias of {self.name!r} is all zeros.")
        self.weights = _joined([model.get_parameter(name) for name in self.names])
        (self._offset, one), self._taken = _rows(ends.input), _rows(others.input)
        self._gain = one - self._offset
        self.takes_examples = self._taken.numel() == probe.others.numel() and torch.allclose(
            self.values(self._taken), probe.others.double(), atol=1e-3
        )
        self.has_zeros = bool(self._taken.min() == 0 and (self._taken == 0).double().mean() > 0.02)
        self.slopes, self.gates = self._relu(probe.closed_units(others))

    @cached_property
    def gradient(self) -> Tensor:
        """The mean gradient in the form of `weights`: `errors^T [features, 1]`."""
        seen = self._probe.observation
        update = unshifted_update(seen)
        return _joined([mean_gradient(seen, n, self.domain.count, update) for n in self.names])

    @cached_property
    def may_lack_columns(self) -> bool:
        """Whether a mask may have hidden some features of every example, which keeps the rank."""
        lengths = self.gradient.norm(dim=0)
        has_gaps = bool(lengths.min() < _GAP * lengths.square().mean().sqrt())
        return has_gaps and may_be_masked(self._probe.observation, self.names[0])

    @property
    def is_wide(self) -> bool:
        """Whether it takes enough features to rebuild an example from."""
        values = math.prod(self.domain.inputs.example_shape)
        return self.weights.shape[1] >= self.domain.fewest_features * values

    @cached_property
    def gates_in_time(self) -> Tensor:
        """`gates`, stacked on the same at the client's final weights if it took several steps."""
        seen, gates = self._probe.observation, self.gates
        assert gates is not None
        if step_count(seen) == 1:
            return gates[None]
        change = _joined([seen.update[name] for name in self.names])
        return torch.stack([gates, gates - self.slopes[:, None] * change])

    def values(self, features: Tensor) -> Tensor:
        """The examples, for a layer that takes them."""
        return ((features - self._offset) / self._gain).view(-1, *self.domain.inputs.example_shape)

    @torch.no_grad()
    def takes_unchanged(self, values: Tensor) -> bool:
        """Whether examples that reach a little past these arrive as they are, in the client's mode.

        Dropout or a clamp before the layer would make these what is left of other examples.
        """
        least, most = values.aminmax(dim=0)
        ends = [least - _BEYOND * (1 + least.abs()), most + _BEYOND * (1 + most.abs())]
        wider = self.domain.projected(torch.stack(ends)).double().cpu()
        model, like, taken = copy_model(self._probe.observation.model), self._probe.like, []
        model.get_submodule(self.name).register_forward_pre_hook(
            lambda _, args, kwargs: taken.append(_rows((*args, *kwargs.values())[0])),
            with_kwargs=True,
        )
        with borrowed_torch_generator(0, like.device):
            for _ in range(_DRAWS):
                taken.clear()
                model(self.domain.model_inputs(wider.to(like)))
                if not (taken and self.values(taken[0]).allclose(wider, rtol=5e-3, atol=5e-3)):
                    return False
        return True

    def feeds(self, later: "DenseLayer") -> bool:
        """Whether `later` takes just what this layer's ReLU gives."""
        if self.gates is None or len(self.gates) != later._taken.shape[1]:
            return False
        return torch.allclose(self._gated(self.gates).relu(), later._taken, atol=1e-4, rtol=1e-3)

    @contextmanager
    def taking(self, model: nn.Module, features: Tensor) -> Iterator[None]:
        """Within this context the layer takes `features`, whatever `model` is given."""

        def swap(_: nn.Module, args: Any, kwargs: Any) -> Any:
            taken = (*args, *kwargs.values())[0]
            return (0 * taken + features.to(taken).view_as(taken),), {}

        with model.get_submodule(self.name).register_forward_pre_hook(swap, with_kwargs=True):
            yield

    @torch.enable_grad()
    def backward_at(
        self, values: Tensor, features: Tensor
    ) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The model's output, and a function from a loss of it to the errors at this layer's."""
        with self.taking(self._probe.model, features):
            calls, output = self._probe.trace(values)
        start = next(call.output for call in calls if call.name == self.name)
        return output, lambda loss: _errors_at(start, loss)

    def _relu(self, closed: Tensor) -> tuple[Tensor, Tensor | None]:
        """A ReLU follows if the units that the weights close are those that pass no error back."""
        ones = torch.ones_like(self.weights[:, :1])
        options = [(ones, 0 * ones)]
        layer, modules = self._probe.model.get_submodule(self.name), self._probe.model.modules()
        norm = next((after for own, after in pairwise(modules) if own is layer), None)
        if isinstance(norm, nn.BatchNorm1d) and not norm.training:
            with suppress(RuntimeError, ValueError):  # It may belong to another layer.
                shifts, tops = _rows(norm(torch.cat([0 * ones, ones], 1).T.to(self._probe.like)))
                options.insert(0, ((tops - shifts)[:, None], shifts[:, None]))
        for slopes, shifts in options:
            gates = slopes * self.weights
            gates[:, -1:] += shifts
            is_negative = self._gated(gates) < -1e-4
            if is_negative.any() and closed[is_negative].all() and not closed.all():
                return slopes[:, 0], gates
        return ones[:, 0], None

    def _gated(self, gates: Tensor) -> Tensor:
        return self._taken @ gates[:, :-1].T + gates[:, -1]


def dense_layers(observation: Observation, domain: Domain) -> Iterator[DenseLayer]:
    """The first, and those that follow it with only a ReLU between. Or an `InputError`.

    A head that takes features is no first layer: matching makes more of what it gives away.
    """
    shape, noun = domain.inputs.example_shape, domain.inputs.noun
    none = InputError(
        f"No linear layer of this model takes the {noun} itself, or is hidden and takes features "
        "that give it back."
    )
    widths = [m.in_features for m in observation.model.modules() if isinstance(m, nn.Linear)]
    if len(widths) < 2 and math.prod(shape) not in widths:
        raise none
    domain.check_size(observation)
    probe = _Probe(observation, domain)
    if not probe.calls:
        raise none
    # In a model of several branches, the layer that takes the example need not run first.
    start = next(
        (at for at, (call, _) in enumerate(probe.calls) if call.input.numel() == probe.size), 0
    )
    layer = DenseLayer(probe, *probe.calls[start])
    if not (layer.takes_examples or (layer.is_wide and start < len(probe.calls) - 1)):
        raise none
    yield layer
    for calls in probe.calls[start + 1 :]:
        try:
            later = DenseLayer(probe, *calls)
        except InputError:
            return
        if not layer.feeds(later):
            return
        yield (layer := later)


class _Probe:
    """The model without its randomness, and its dense layers' calls on made-up examples."""

    def __init__(self, observation: Observation, domain: Domain) -> None:
        self.observation, self.domain = observation, domain
        self.model = without_randomness(copy_model(observation.model))
        self.like = next(self.model.parameters())
        # In two batches, since train-mode BatchNorm scales each batch in its own way.
        self.others = torch.rand(2, *domain.inputs.example_shape)
        ends, self.size = torch.zeros_like(self.others), self.others.numel()
        ends[1] = 1
        calls, self._output = self.trace(self.others)
        self.calls = [
            (end, other)
            for end, other in zip(self.trace(ends)[0], calls, strict=False)
            if isinstance(end.layer, nn.Linear) and end.name == other.name
            if end.input.numel() == other.input.numel() == 2 * end.layer.in_features
        ]

    def trace(self, values: Tensor) -> tuple[list[Call], Any]:
        return trace(self.model, self.domain.model_inputs(values.to(self.like)))

    @torch.enable_grad()
    def closed_units(self, call: Call) -> Tensor:
        """For each example, the units through which no gradient passes, as behind a closed ReLU."""
        outputs = (t for t in pytree.tree_leaves(self._output) if isinstance(t, Tensor))
        terms = [(t * torch.randn_like(t)).sum() for t in outputs if t.requires_grad]
        if not (terms and call.output.requires_grad):
            return torch.ones_like(_rows(call.output), dtype=torch.bool)
        return _errors_at(call.output, torch.stack(terms).sum()).view(2, -1) == 0


def _errors_at(outputs: Tensor, loss: Tensor) -> Tensor:
    (back,) = torch.autograd.grad(loss, outputs, retain_graph=True, materialize_grads=True)
    return _rows(back)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1, tensor.shape[-1]).double().cpu()


def _joined(weight_and_bias: list[Tensor]) -> Tensor:
    return torch.column_stack(weight_and_bias).detach().double().cpu()
