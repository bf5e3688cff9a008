"""Adagrad and its descendants: the gradient, over the root of its past squares."""

from dataclasses import dataclass

from torch import Tensor

from .arithmetic import descend, moving_average, safe_sqrt, shrink, with_decay
from .optimizer import Optimizer, Slots
from .settings import Scalar, is_off, require_positive, require_range


@dataclass(frozen=True, eq=False, kw_only=True)
class Adagrad(Optimizer):
    """`w -= lr / (1 + t * lr_decay) * g / (sqrt(sum of g²) + eps)`, after `t` earlier steps.

    The sum starts at `initial_accumulator_value`.
    """

    eps: Scalar = 1e-10
    lr_decay: Scalar = 0.0
    initial_accumulator_value: Scalar = 0.0

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("eps", self.eps)
        require_range("lr_decay", self.lr_decay)
        require_range("initial_accumulator_value", self.initial_accumulator_value)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        count = slots.get("count", 0)
        total = slots.get("total", self.initial_accumulator_value) + grad.square()
        if not is_off(self.lr_decay):
            lr = lr / (1 + count * self.lr_decay)
        weight = descend(weight, grad / (safe_sqrt(total) + self.eps), lr)
        return weight, {"count": count + 1, "total": total}


@dataclass(frozen=True, eq=False, kw_only=True)
class RMSprop(Optimizer):
    """`w -= lr * g / (sqrt(moving average of g²) + eps)`, with optional momentum.

    With `centered`, the variance of `g` takes the place of its mean square.
    """

    alpha: Scalar = 0.99
    eps: Scalar = 1e-8
    momentum: Scalar = 0.0
    centered: bool = False

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("alpha", self.alpha, below=1)
        require_range("momentum", self.momentum)
        require_positive("eps", self.eps)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        square = moving_average(slots.get("square"), grad.square(), self.alpha)
        kept = {"square": square}
        if self.centered:
            kept["mean"] = moving_average(slots.get("mean"), grad, self.alpha)
            square = (square - kept["mean"].square()).clamp(min=0)  # Rounding may pass 0.
        velocity = grad / (safe_sqrt(square) + self.eps)
        if "velocity" in slots and not is_off(self.momentum):
            velocity = velocity + self.momentum * slots["velocity"]
        return descend(weight, velocity, lr), kept | {"velocity": velocity}


@dataclass(frozen=True, eq=False, kw_only=True)
class Adadelta(Optimizer):
    """`w -= lr * d`, with `d = g * sqrt(mean past d² + eps) / sqrt(mean g² + eps)`.

    Both means are moving averages at `rho`. The paper has no rate, which is `lr=1`.

    Zeiler, "ADADELTA: An Adaptive Learning Rate Method", 2012.
    """

    rho: Scalar = 0.9
    eps: Scalar = 1e-6

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("rho", self.rho, below=1)
        require_positive("eps", self.eps)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        square = moving_average(slots.get("square"), grad.square(), self.rho)
        delta = (
            (slots.get("delta_square", 0.0) + self.eps) ** 0.5 / (square + self.eps).sqrt() * grad
        )
        delta_square = moving_average(slots.get("delta_square"), delta.square(), self.rho)
        return descend(weight, delta, lr), {"square": square, "delta_square": delta_square}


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
        require_positive("eps", self.eps)
        require_positive("clip_threshold", self.clip_threshold)
        require_range("-decay_rate", -self.decay_rate)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        count = slots.get("count", 0) + 1
        beta = 1 - count**self.decay_rate
        square = grad.square() + self.eps
        # Dividing by roots, since the derivative of rsqrt overflows float32 at eps.
        if grad.dim() >= 2:
            rows = moving_average(slots.get("rows"), square.mean(-1, keepdim=True), beta)
            columns = moving_average(slots.get("columns"), square.mean(-2, keepdim=True), beta)
            direction = grad / columns.sqrt() * (rows.mean(-2, keepdim=True).sqrt() / rows.sqrt())
            slots = {"count": count, "rows": rows, "columns": columns}
        else:
            square = moving_average(slots.get("square"), square, beta)
            direction = grad / square.sqrt()
            slots = {"count": count, "square": square}
        excess = (direction.square().mean() / self.clip_threshold**2).clamp(min=1).sqrt()
        return descend(shrink(weight, lr, decay), direction / excess, lr), slots
