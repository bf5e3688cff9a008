"""What every optimizer shares: stepping by name, and half-precision and complex weights."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..params import Params
from .settings import Scalar, require_range, setting_for

Slots = dict[str, Any]
State = dict[str, Slots]

HALF_PRECISION = (torch.float16, torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Optimizer(ABC):
    """What all differentiable optimizers share.

    An optimizer is a frozen value with two pure methods: `state = init(params)` and `params, state
    = step(params, grads, state)`. It keeps the meta-gradient finite where a gradient is zero. A
    setting that is a tensor gets its gradient, at 0 too. A tensor's range is not checked, so keep a
    learned `eps` above 0.

    Weights in float16 or bfloat16 are stepped in float32, and then rounded. For them, only the
    steps of `SGD` and `ASGD` can be differentiated by the gradient. With the others, rounding would
    swamp the result, so the backward pass raises. First-order algorithms take them all. A complex
    weight is stepped as two real ones, as in torch, except that `Adafactor` refuses it.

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
        require_range("lr", self.lr)
        require_range("weight_decay", self.weight_decay)

    def init(self, params: Params) -> State:
        """The state before the first step."""
        return {name: {} for name in params}

    def step(self, params: Params, grads: Params, state: State) -> tuple[Params, State]:
        """New weights and state. A parameter with no gradient passes through, as in torch."""
        params, state = dict(params), dict(state)
        for name, grad in grads.items():
            if name not in params:
                raise KeyError(f"There is a gradient for {name!r}, which is not among the params.")
            if name not in state:
                raise KeyError(f"The state has no entry for {name!r}. Start it with init(params).")
            weight, step = params[name], self._step_one
            if weight.dtype in HALF_PRECISION:
                step = self._step_in_float32
            elif weight.is_complex():
                step = self._step_as_pairs
            params[name], state[name] = step(
                weight,
                grad.to_dense() if grad.is_sparse else grad,
                state[name],
                setting_for(name, "lr", self.lr),
                setting_for(name, "weight_decay", self.weight_decay),
            )
        return params, state

    @abstractmethod
    def _step_one(
        self, weight: Tensor, grad: Tensor, slots: Slots, lr: Scalar, decay: Scalar
    ) -> tuple[Tensor, Slots]: ...

    def _scaled(self, factor: Scalar) -> Self:
        """This optimizer with every rate multiplied by `factor`."""
        if isinstance(self.lr, Mapping):
            return self._with(lr={name: rate * factor for name, rate in self.lr.items()})
        return self._with(lr=self.lr * factor)

    def _with(self, **settings: Any) -> Self:
        """A copy. `dataclasses.replace` would reset what a subclass's own `__init__` takes."""
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    def _members(self, steps: int) -> Iterator["Optimizer | None"]:
        """The optimizers that take its first `steps` steps, and None for each frozen group."""
        yield self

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


def slots_for(weight: Tensor, slots: Slots) -> Slots:
    """The slots of a step on the whole of `weight`, laid out as `Optimizer.step` keeps them."""

    def each(change: Callable[[Tensor], Tensor]) -> Slots:
        return {key: change(x) if isinstance(x, Tensor) else x for key, x in slots.items()}

    if slots and weight.dtype in HALF_PRECISION:
        return {"master": each(Tensor.float), "rounding": 0.0}
    if slots and weight.is_complex():
        return {"real": each(torch.real), "imag": each(torch.imag)}
    return slots


def require_same_kind(given: Slots, made: Slots, name: str) -> None:
    """Refuse slots that another kind of optimizer left, which a step would misread or drop."""
    if given and given.keys() != made.keys():
        raise ValueError(
            f"The state is another optimizer's: for {name!r} it holds {sorted(given)}, but this "
            f"one keeps {sorted(made)}."
        )
    for key, value in given.items():
        if isinstance(value, dict):
            require_same_kind(value, made[key], name)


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


def _widened(setting: Scalar) -> Scalar:
    is_half = isinstance(setting, Tensor) and setting.dtype in HALF_PRECISION
    return setting.float() if is_half else setting  # type: ignore[union-attr]
