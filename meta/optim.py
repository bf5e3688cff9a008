"""Optimizers whose steps can be differentiated: frozen settings, a pure `init` and `step`.

Each follows the `torch.optim` class of its name (Adafactor follows transformers'), and is written
without in-place operations, so gradients flow to the weights, the gradients and every setting
that is a tensor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .params import Params

__all__ = ["SGD", "Adafactor", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop"]

Scalar = float | Tensor
Slots = dict[str, Any]
State = dict[str, Slots]

HALF_PRECISION = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Optimizer(ABC):
    """What all differentiable optimizers share.

    Args:
        lr: A number, a tensor (to learn it), or one of those for each parameter name. A tensor
            may have its parameter's shape.
        weight_decay: Likewise.

    Any other number among an optimizer's settings may be a tensor too.
    """

    lr: Scalar | Mapping[str, Scalar]
    _: KW_ONLY
    weight_decay: Scalar | Mapping[str, Scalar] = 0.0

    elementwise: ClassVar[bool] = False
    """Whether each element steps on its own, so that many tasks' weights can step as one stack."""
    adaptive: ClassVar[bool] = True
    """Whether a step divides by the gradient's size, so that its slope is huge near 0."""

    def __post_init__(self) -> None:
        _require_range("lr", self.lr)
        _require_range("weight_decay", self.weight_decay)

    def init(self, params: Params) -> State:
        """The state before the first step."""
        return {name: {} for name in params}

    def step(self, params: Params, grads: Params, state: State) -> tuple[Params, State]:
        """New weights and state. A parameter with no gradient passes through, as in torch."""
        params, state = dict(params), dict(state)
        for name, grad in grads.items():
            if name not in params:
                raise KeyError(f"There is a gradient for {name!r}, which is not among the params.")
            weight, step = params[name], self._step_one
            if weight.dtype in HALF_PRECISION:
                step = self._step_in_float32
            elif weight.is_complex():
                step = self._step_as_pairs
            params[name], state[name] = step(
                weight,
                grad.to_dense() if grad.is_sparse else grad,
                state[name],
                _setting_for(name, "lr", self.lr),
                _setting_for(name, "weight_decay", self.weight_decay),
            )
        return params, state

    @abstractmethod
    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]: ...

    def _step_in_float32(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        """Half precision would round eps, small squares and small steps to zero."""
        if self.adaptive:
            grad = _WithoutDerivative.apply(grad, type(self).__name__)
        master = weight.float() + slots.get("rounding", 0.0)
        master, slots = self._step_one(
            master, grad.float(), slots.get("master", {}), _widened(lr), _widened(decay)
        )
        weight = master.to(weight.dtype)
        rounding = (master - weight).detach().nan_to_num(0, 0, 0)  # An infinite weight has none.
        return weight, {"master": slots, "rounding": rounding}

    def _step_as_pairs(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        """As in torch, the real and the imaginary part are two weights."""
        if not self.elementwise:
            raise TypeError(
                f"{type(self).__name__} cannot step complex parameters. Use Adam, or store them "
                "with torch.view_as_real."
            )
        real, real_slots = self._step_one(weight.real, grad.real, slots.get("real", {}), lr, decay)
        imag, imag_slots = self._step_one(weight.imag, grad.imag, slots.get("imag", {}), lr, decay)
        return real + 1j * imag, {"real": real_slots, "imag": imag_slots}


@dataclass(frozen=True, eq=False, kw_only=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum: `b = momentum * b + g`, `w -= lr * b`."""

    momentum: Scalar = 0.0
    nesterov: bool = False

    elementwise = True
    adaptive = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_range("momentum", self.momentum)
        if self.nesterov and _is_off(self.momentum):
            raise ValueError("nesterov=True needs a momentum above 0.")

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = _with_decay(grad, weight, decay)
        if not _is_off(self.momentum):
            velocity = grad + self.momentum * slots["velocity"] if slots else grad
            slots = {"velocity": velocity}
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return _descend(weight, grad, lr), slots


@dataclass(frozen=True, eq=False, kw_only=True)
class Adam(Optimizer):
    """`w -= lr * m / (sqrt(v) + eps)` on bias-corrected moments. Decay joins the gradient."""

    betas: tuple[Scalar, Scalar] = (0.9, 0.999)
    eps: Scalar = 1e-8

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for beta in self.betas:
            _require_range("betas", beta, below=1)
        _require_positive("eps", self.eps)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = _with_decay(grad, weight, decay)
        beta1, beta2 = self.betas
        count = slots.get("count", 0) + 1
        mean = _moving_average(slots.get("mean"), grad, beta1)
        square = _moving_average(slots.get("square"), grad.square(), beta2)
        scale = _safe_sqrt(square) / (1 - beta2**count) ** 0.5 + self.eps
        weight = _descend(weight, mean / scale, lr / (1 - beta1**count))
        return weight, {"count": count, "mean": mean, "square": square}


@dataclass(frozen=True, eq=False, kw_only=True)
class AdamW(Adam):
    """Adam whose decay shrinks the weights directly. As in torch, the decay defaults to 0.01."""

    weight_decay: Scalar | Mapping[str, Scalar] = 0.01

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        return super()._step_one(_shrink(weight, lr, decay), grad, slots, lr, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Adagrad(Optimizer):
    """`w -= lr * g / (sqrt(sum of g²) + eps)`."""

    eps: Scalar = 1e-10

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive("eps", self.eps)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = _with_decay(grad, weight, decay)
        total = slots.get("total", 0.0) + grad.square()
        return _descend(weight, grad / (_safe_sqrt(total) + self.eps), lr), {"total": total}


@dataclass(frozen=True, eq=False, kw_only=True)
class RMSprop(Optimizer):
    """`w -= lr * g / (sqrt(moving average of g²) + eps)`, with optional momentum."""

    alpha: Scalar = 0.99
    eps: Scalar = 1e-8
    momentum: Scalar = 0.0

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_range("alpha", self.alpha, below=1)
        _require_range("momentum", self.momentum)
        _require_positive("eps", self.eps)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = _with_decay(grad, weight, decay)
        square = _moving_average(slots.get("square"), grad.square(), self.alpha)
        velocity = grad / (_safe_sqrt(square) + self.eps)
        if slots and not _is_off(self.momentum):
            velocity = velocity + self.momentum * slots["velocity"]
        return _descend(weight, velocity, lr), {"square": square, "velocity": velocity}


@dataclass(frozen=True, eq=False, kw_only=True)
class Adafactor(Optimizer):
    """Adafactor with a fixed rate: a matrix's second moment is kept as row and column means.

    This is transformers' `Adafactor(relative_step=False, scale_parameter=False)`.
    `torch.optim.Adafactor` is a different rule.

    Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", 2018.
    """

    eps: Scalar = 1e-30
    clip_threshold: Scalar = 1.0
    decay_rate: Scalar = -0.8

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_positive("eps", self.eps)
        _require_positive("clip_threshold", self.clip_threshold)
        _require_range("-decay_rate", -self.decay_rate)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        count = slots.get("count", 0) + 1
        beta = 1 - count**self.decay_rate
        square = grad.square() + self.eps
        # Dividing by roots, since the derivative of rsqrt overflows float32 at eps.
        if grad.dim() >= 2:
            rows = _moving_average(slots.get("rows"), square.mean(-1, keepdim=True), beta)
            columns = _moving_average(slots.get("columns"), square.mean(-2, keepdim=True), beta)
            direction = grad / columns.sqrt() * (rows.mean(-2, keepdim=True).sqrt() / rows.sqrt())
            slots = {"count": count, "rows": rows, "columns": columns}
        else:
            square = _moving_average(slots.get("square"), square, beta)
            direction = grad / square.sqrt()
            slots = {"count": count, "square": square}
        excess = (direction.square().mean() / self.clip_threshold**2).clamp(min=1).sqrt()
        return _descend(_shrink(weight, lr, decay), direction / excess, lr), slots


class _WithoutDerivative(torch.autograd.Function):
    """Passes a half-precision gradient to an adaptive step, and raises if that is differentiated.

    The step's slope is `lr / eps` where rounding has made a gradient 0, which swamps the rest.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, optimizer: str) -> Tensor:
        return grad.view_as(grad)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.optimizer = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise ValueError(
            f"{ctx.optimizer}'s step cannot be differentiated in float16 or bfloat16: rounding "
            "would swamp the result. Keep the weights in float32, step them by SGD, or use a "
            "first-order algorithm."
        )


def _descend(weight: Tensor, direction: Tensor, lr: Scalar) -> Tensor:
    if isinstance(lr, Tensor):
        return weight - lr * direction
    return torch.add(weight, direction, alpha=-lr)


def _is_off(setting: Scalar) -> bool:
    """A tensor is never off, since its term has a gradient at 0 too."""
    return not isinstance(setting, Tensor) and setting == 0


def _plus(base: Tensor, factor: Scalar, term: Tensor) -> Tensor:
    # `alpha` would read a tensor as a plain number, and drop its gradient.
    if isinstance(factor, Tensor):
        return base + factor * term
    return torch.add(base, term, alpha=factor)


def _with_decay(grad: Tensor, weight: Tensor, decay: Scalar) -> Tensor:
    return grad if _is_off(decay) else _plus(grad, decay, weight)


def _shrink(weight: Tensor, lr: Scalar, decay: Scalar) -> Tensor:
    return weight if _is_off(decay) else weight * (1 - lr * decay)


def _moving_average(average: Tensor | None, value: Tensor, beta: Scalar) -> Tensor:
    fresh = (1 - beta) * value
    return fresh if average is None else _plus(fresh, beta, average)


def _widened(setting: Scalar) -> Scalar:
    is_half = isinstance(setting, Tensor) and setting.dtype in HALF_PRECISION
    return setting.float() if is_half else setting  # type: ignore[union-attr]


def _safe_sqrt(value: Tensor) -> Tensor:
    """A root with slope 0 at 0, where one infinite slope would turn a meta-gradient to NaN."""
    zero = value == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, value).sqrt())


def _setting_for(name: str, label: str, setting: Any) -> Any:
    if not isinstance(setting, Mapping):
        return setting
    if name not in setting:
        raise KeyError(f"{label} is given by name, but has no entry for {name!r}.")
    return setting[name]


def _require_range(label: str, setting: Any, below: float = math.inf) -> None:
    # A learned tensor may cross zero (Meta-SGD), and reading it would break vmap and tracing.
    for value in setting.values() if isinstance(setting, Mapping) else [setting]:
        if not isinstance(value, Tensor) and not 0 <= value < below:
            bound = "finite" if below == math.inf else f"below {below}"
            raise ValueError(f"{label} must be at least 0 and {bound}, not {value}.")


def _require_positive(label: str, value: Scalar) -> None:
    if not isinstance(value, Tensor) and not 0 < value < math.inf:
        raise ValueError(f"{label} must be above 0 and finite, not {value}.")
