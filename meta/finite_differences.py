"""Compare a model's derivatives, as `functional_forward` gives them, with finite differences."""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .forward import functional_forward
from .forward.inventory import Inventory
from .forward.replica import Replica
from .forward.tensors import tensors_in

_ORDINALS = {1: "first", 2: "second", 3: "third"}
# A step across a kink, as ReLU's, spoils one size. A wrong derivative is wrong at all of them.
_STEPS = (1e-6, 1e-7, 1e-8, 1e-5, 1e-4)


@dataclass(frozen=True)
class CheckReport:
    """What `check` found. It is true if every order agrees, and prints as a line for each.

    Attributes:
        errors: The relative error of each order. It is infinite where differentiating raised.
        tolerance: The largest error that counts as agreement.
        failures: What torch said, for each order at which it raised.
    """

    errors: dict[int, float]
    tolerance: float
    failures: dict[int, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(f"{_ORDINALS[n]} derivative: {self._verdict(n)}" for n in self.errors)

    def _verdict(self, order: int) -> str:
        if order in self.failures:
            return f"RAISES: {self.failures[order]}"
        word = "agrees" if self.errors[order] <= self.tolerance else "WRONG"
        return f"{word} (relative error {self.errors[order]:.1e})"


def check(
    model: nn.Module, /, *inputs: Any, order: int = 3, tolerance: float = 1e-5, **kwargs: Any
) -> CheckReport:
    """Test the derivatives of `model(*inputs, **kwargs)` against float64 central differences.

    It moves the trainable parameters and the floating-point tensor arguments in one random
    direction, and compares each order with differences of the order below. The model, in its
    present train or eval mode, and the global random state are left as they were.

    Dropout masks are held fixed. Weights that are exactly zero first get small random values, so
    that a gate which starts at zero hides nothing. On a device with no float64, such as MPS, the
    comparison runs on the CPU.

    A gradient that differs from the derivative on purpose also counts as wrong. That covers
    `detach`, straight-through estimators, and the row of `Embedding(padding_idx=...)` if the input
    uses it. So does a model that casts to float32 inside, because its differences are too coarse.

    Args:
        model: Any module that can run in float64.
        order: The highest order to test. MAML and gradient inversion need 2, and inverting a
            second-order MAML update needs 3.
        tolerance: The largest relative error that counts as agreement.

    Returns:
        A report that prints as a line for each order. Its `ok` says whether all orders agree,
            `errors` has the relative error by order, and `failures` has torch's message for an
            order that raised.

    Examples:
        >>> import torch, meta
        >>> meta.check(torch.nn.LayerNorm(4), torch.arange(8.0).view(2, 4)).ok
        True
    """
    if order not in _ORDINALS:
        raise ValueError(f"order must be 1, 2 or 3, not {order!r}.")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be above 0 and finite, not {tolerance}.")
    errors, failures = {}, {}
    with torch.inference_mode(False), torch.enable_grad():
        _require_callable(model, inputs, kwargs)
        line = _Line(model, {**dict(enumerate(inputs)), **kwargs})
        line.derivative(0, 0.0)  # A model that cannot run in float64 raises here.
        for n in range(1, order + 1):
            try:
                errors[n] = line.error(n, tolerance)
            except RuntimeError as failure:
                errors[n], failures[n] = math.inf, str(failure)
    return CheckReport(errors, tolerance, failures)


class _Line:
    """A smooth scalar function of the model's output, along a line through weights and inputs."""

    def __init__(self, model: nn.Module, arguments: dict[Any, Any]) -> None:
        self._model = _in_float64(model)
        self._arguments = {key: _widened(value) for key, value in arguments.items()}
        weights = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        data = {key: value for key, value in self._arguments.items() if _is_continuous(value)}
        self._names, self._keys = list(weights), list(data)
        generator = torch.Generator().manual_seed(0)
        # A weight of zero would hide the branch behind it, and can put a ReLU on its kink.
        self._start = [
            weight.detach().where(weight != 0, 0.1 * _random_like(weight, generator))
            for weight in weights.values()
        ]
        self._start += [value.detach() for value in data.values()]
        if not self._start:
            raise ValueError("There is no trainable parameter or floating-point input to check.")
        self._direction = [_random_like(weight, generator) for weight in weights.values()]
        # In proportion to the data, so that a mask's zeros and infinities stay what they are.
        self._direction += [
            _random_like(value, generator) * value.where(value.isfinite(), 0)
            for value in data.values()
        ]

    def error(self, order: int, tolerance: float) -> float:
        exact = self.derivative(order, 0.0)
        if order == 1:
            exact = self._along(exact)
        smallest = math.inf
        for step in _STEPS:
            ahead, behind = self.derivative(order - 1, step), self.derivative(order - 1, -step)
            estimate = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
            gap = _norm([a - b for a, b in zip(exact, estimate, strict=True)])
            if math.isfinite(gap):
                smallest = min(smallest, gap and gap / max(_norm(exact), _norm(estimate)))
            if smallest <= tolerance:
                break
        return smallest

    def derivative(self, order: int, offset: float) -> list[Tensor]:
        """The value for order 0. Else the gradient of the order below, taken along the line."""
        point = [
            (start + offset * direction).requires_grad_()
            for start, direction in zip(self._start, self._direction, strict=True)
        ]
        result = [self._value(point)]
        for n in range(1, order + 1):
            (scalar,) = result if n == 1 else self._along(result)
            if not scalar.requires_grad:
                return [torch.zeros_like(value) for value in point]
            grads = torch.autograd.grad(
                scalar, point, create_graph=n < order, materialize_grads=True
            )
            result = [grad.to_dense() for grad in grads]
        return [value.detach() for value in result]

    def _value(self, point: list[Tensor]) -> Tensor:
        count = len(self._names)
        params = dict(zip(self._names, point[:count], strict=True))
        arguments = {key: _widened(value) for key, value in self._arguments.items()}
        arguments |= {key: x.clone() for key, x in zip(self._keys, point[count:], strict=True)}
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        with _keeping_random_state(point):  # Every call draws the same dropout masks.
            output = functional_forward(self._model, params, *args, **kwargs)
        outputs = [_real(value) for value in tensors_in(output) if _is_continuous(value)]
        if not outputs:
            raise ValueError("The model's output holds no floating-point tensor to differentiate.")
        generator = torch.Generator().manual_seed(1)
        terms = [
            (value.where(~value.isinf(), 0) + _random_like(value, generator)).sin().sum()
            for value in outputs
        ]
        return sum(terms[1:], terms[0])

    def _along(self, gradient: list[Tensor]) -> list[Tensor]:
        terms = [
            (_real(g) * _real(d)).sum() for g, d in zip(gradient, self._direction, strict=True)
        ]
        return [sum(terms[1:], terms[0])]


def _require_callable(model: nn.Module, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raise what a real call would. The float64 copy hides references to the model's weights."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    params = {name: p.detach() for name, p in model.named_parameters() if not is_lazy(p)}
    inputs, kwargs = _mapped((inputs, kwargs), lambda tensor: tensor.detach().clone())
    with _keeping_random_state([*params.values(), *tensors_in((inputs, kwargs))]):
        functional_forward(model, params, *inputs, **kwargs)


def _keeping_random_state(tensors: list[Tensor]) -> AbstractContextManager[None]:
    devices: list[Any] = list({tensor.device for tensor in tensors if not tensor.is_cpu})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")


@functools.cache
def _home_of_float64(device: torch.device) -> torch.device:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # As on MPS.
        return torch.device("cpu")
    return device


def _in_float64(model: nn.Module) -> nn.Module:
    """A copy that, unlike a deep one, has its closures and hooks pointing at itself."""
    inventory = Inventory(model)
    tensors = {
        id(own): _widened(own).requires_grad_(own.requires_grad)
        for own in inventory.tensors.values()
    }
    return Replica(inventory.modules.values(), tensors, _widened)[model]


def _widened(value: Any) -> Any:
    """A detached float64 copy of the tensors in `value`, on the CPU if their device has none."""

    def widen(tensor: Tensor) -> Tensor:
        inexact = tensor.is_floating_point() or tensor.is_complex()
        dtype = torch.promote_types(tensor.dtype, torch.float64) if inexact else tensor.dtype
        return tensor.detach().to(_home_of_float64(tensor.device)).to(dtype, copy=True)

    return _mapped(value, widen)


def _mapped(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return convert(value)
    if not tensors_in(value):
        return value
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))([_mapped(item, convert) for item in value])
    if isinstance(value, Mapping):
        return {key: _mapped(item, convert) for key, item in value.items()}
    if hasattr(value, "stores"):  # PyG's Data
        return value.clone().apply(convert)
    value = copy.copy(value)
    for key in getattr(value, "__dataclass_fields__", None) or list(vars(value)):
        object.__setattr__(value, key, _mapped(getattr(value, key), convert))
    return value


def _is_continuous(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_floating_point() or value.is_complex()


def _real(value: Tensor) -> Tensor:
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value


def _random_like(value: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(value.shape, dtype=value.dtype, device="cpu", generator=generator)
    return noise.to(value.device)


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(tensor).item() for tensor in tensors))
