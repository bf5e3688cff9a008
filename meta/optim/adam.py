"""Adam and its variants: a moving average of the gradient, over a measure of its size."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from .arithmetic import descend, moving_average, plus, safe_sqrt, shrink, with_decay
from .optimizer import Optimizer, Slots
from .settings import Scalar, require_positive, require_range


@dataclass(frozen=True, eq=False, kw_only=True)
class _Moments(Optimizer):
    betas: tuple[Scalar, Scalar] = (0.9, 0.999)
    eps: Scalar = 1e-8

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.betas) != 2:
            raise ValueError(f"betas must be a pair, not {self.betas}.")
        for beta in self.betas:
            require_range("betas", beta, below=1)
        require_positive("eps", self.eps)


@dataclass(frozen=True, eq=False, kw_only=True)
class Adam(_Moments):
    """`w -= lr * m / (sqrt(v) + eps)` on bias-corrected moments. Decay joins the gradient.

    With `amsgrad`, the largest `v` so far takes the place of `v`.
    """

    amsgrad: bool = False

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        beta1, beta2 = self.betas
        count = slots.get("count", 0) + 1
        mean = moving_average(slots.get("mean"), grad, beta1)
        square = moving_average(slots.get("square"), grad.square(), beta2)
        kept = {"count": count, "mean": mean, "square": square}
        if self.amsgrad:
            square = square.maximum(slots["largest"]) if "largest" in slots else square
            kept["largest"] = square
        scale = safe_sqrt(square) / (1 - beta2**count) ** 0.5 + self.eps
        return descend(weight, mean / scale, lr / (1 - beta1**count)), kept


@dataclass(frozen=True, eq=False, kw_only=True)
class AdamW(Adam):
    """Adam whose decay shrinks the weights directly. As in torch, the decay defaults to 0.01."""

    weight_decay: Scalar | Mapping[str, Scalar] = 0.01

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        return super()._step_one(shrink(weight, lr, decay), grad, slots, lr, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class Adamax(_Moments):
    """`w -= lr * m / u` on the bias-corrected mean, with `u = max(beta2 * u, |g| + eps)`.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        beta1, beta2 = self.betas
        count = slots.get("count", 0) + 1
        mean = moving_average(slots.get("mean"), grad, beta1)
        norm = grad.abs() + self.eps
        if "norm" in slots:
            norm = norm.maximum(beta2 * slots["norm"])
        weight = descend(weight, mean / norm, lr / (1 - beta1**count))
        return weight, {"count": count, "mean": mean, "norm": norm}


@dataclass(frozen=True, eq=False, kw_only=True)
class NAdam(_Moments):
    """Adam with Nesterov's momentum, which warms up from `beta1 / 2` at `momentum_decay`.

    With `decoupled_weight_decay`, the decay shrinks the weights directly, as in AdamW.

    Dozat, "Incorporating Nesterov Momentum into Adam", 2016.
    """

    momentum_decay: Scalar = 4e-3
    decoupled_weight_decay: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("momentum_decay", self.momentum_decay)

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        if self.decoupled_weight_decay:
            weight = shrink(weight, lr, decay)
        else:
            grad = with_decay(grad, weight, decay)
        beta1, beta2 = self.betas
        count = slots.get("count", 0) + 1
        mean = moving_average(slots.get("mean"), grad, beta1)
        square = moving_average(slots.get("square"), grad.square(), beta2)
        mu, next_mu = (
            beta1 * (1 - 0.96 ** (t * self.momentum_decay) / 2) for t in (count, count + 1)
        )
        product = slots.get("mu_product", 1.0) * mu
        ahead = plus((1 - mu) / (1 - product) * grad, next_mu / (1 - product * next_mu), mean)
        scale = safe_sqrt(square) / (1 - beta2**count) ** 0.5 + self.eps
        kept = {"count": count, "mean": mean, "square": square, "mu_product": product}
        return descend(weight, ahead / scale, lr), kept
