"""Steps in proportion to the gradient."""

from dataclasses import dataclass

from torch import Tensor

from .arithmetic import descend, plus, shrink, with_decay
from .optimizer import Optimizer, Slots
from .settings import Scalar, is_off, require_range


@dataclass(frozen=True, eq=False, kw_only=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum: `b = momentum * b + g`, `w -= lr * b`.

    After the first step, `g` enters `b` multiplied by `1 - dampening`.
    """

    momentum: Scalar = 0.0
    nesterov: bool = False
    dampening: Scalar = 0.0

    elementwise = True
    adaptive = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("momentum", self.momentum)
        if self.nesterov and is_off(self.momentum):
            raise ValueError("nesterov=True needs a momentum above 0.")
        require_range("dampening", self.dampening)
        if not is_off(self.dampening) and (self.nesterov or is_off(self.momentum)):
            raise ValueError("dampening needs a momentum above 0, and nesterov=False.")

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        if not is_off(self.momentum):
            velocity = grad
            if "velocity" in slots:
                damped = grad if is_off(self.dampening) else (1 - self.dampening) * grad
                velocity = damped + self.momentum * slots["velocity"]
            slots = {"velocity": velocity}
            grad = grad + self.momentum * velocity if self.nesterov else velocity
        return descend(weight, grad, lr), slots


@dataclass(frozen=True, eq=False, kw_only=True)
class ASGD(Optimizer):
    """Averaged SGD: `w -= eta * (g + lambd * w)`, with `eta = lr / (1 + lambd * lr * t)**alpha`.

    A step returns the last iterate. The mean of those after step `t0` is the state's "average".
    As in torch, each step works out the next one's `eta`, so a new rate acts one step late.

    Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.
    """

    lambd: Scalar = 1e-4
    alpha: Scalar = 0.75
    t0: Scalar = 1e6

    elementwise = True
    adaptive = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for label in ("lambd", "alpha", "t0"):
            require_range(label, getattr(self, label))

    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]:
        grad = with_decay(grad, weight, decay)
        count, eta = slots.get("count", 0) + 1, slots.get("eta", lr)
        weight = descend(shrink(weight, eta, self.lambd), grad, eta)
        average = slots.get("average")
        averaged = count - self.t0
        return weight, {
            "count": count,
            "average": weight if average is None else plus(average, slots["mu"], weight - average),
            "eta": lr / (1 + self.lambd * lr * count) ** self.alpha,
            "mu": 1 / (averaged.clamp(min=1) if isinstance(averaged, Tensor) else max(1, averaged)),
        }
