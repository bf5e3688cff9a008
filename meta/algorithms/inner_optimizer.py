"""An algorithm's `inner` argument: the optimizer that it names, and which settings it learns."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import optim
from ..forward.tensors import leaves_behind
from .tasks import tensors_of

Inner = Callable[..., optim.Optimizer]
"""A function from a rate to an optimizer."""

_BY_NAME: dict[str, Inner] = {
    "sgd": optim.SGD,
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "adagrad": optim.Adagrad,
    "adadelta": optim.Adadelta,
    "asgd": optim.ASGD,
    "rmsprop": optim.RMSprop,
    "adafactor": optim.Adafactor,
}


def resolve_inner(inner: str | Inner) -> Inner:
    if not callable(inner) and inner not in _BY_NAME:
        raise ValueError(
            f"inner must be in {tuple(_BY_NAME)} or a function from a rate to one of "
            f"meta.optim, not {inner!r}."
        )
    return inner if callable(inner) else _BY_NAME[inner]


def require_learnable_settings(
    inner: Inner, lr: float, steps: int, parameters: Iterable[Tensor], differentiated: bool
) -> None:
    """Refuse a setting that requires a gradient and would get none."""
    if inner in _BY_NAME.values():
        return
    with torch.enable_grad():
        members = (member for member in inner(lr)._members(steps) if member is not None)
        settings = tensors_of([list(vars(each).values()) for each in members])
    learned = {leaf for setting in settings for leaf in leaves_behind(setting)}
    if learned and not differentiated:
        raise ValueError(
            "A setting of inner requires a gradient, but this algorithm does not differentiate "
            "its inner steps. Detach the setting, or use second-order MAML."
        )
    if not learned.issubset(parameters):
        raise ValueError(
            "A setting of inner requires a gradient, but backward() reaches the learner's "
            "parameters only. Make it one, as in `learner.momentum = momentum` for an "
            "nn.Parameter, or detach it."
        )
