"""Optimizers made of others: one for each group of parameters, or a rate that changes."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from torch import Tensor

from ..params import Params
from .optimizer import Optimizer, State
from .settings import Scalar, require_range

Patterns = str | tuple[str, ...]

_CLOCK = ""  # The state counts a schedule's steps under a name that no parameter can have.


@dataclass(frozen=True, eq=False)
class _Composite(Optimizer):
    """Its members hold the settings and take the steps."""

    lr: Any = field(default=None, init=False, repr=False)
    weight_decay: Any = field(default=None, init=False, repr=False)

    def _step_one(self, *_: Any) -> NoReturn:
        raise TypeError(f"{type(self).__name__} steps through its members.")


@dataclass(frozen=True, eq=False)
class Grouped(_Composite):
    """An optimizer for each group of parameters.

    A pattern that matches nothing is refused, and so is a gradient for a parameter that is in no
    group. `Grouped` and `Scheduled` nest in either order. Both serve in `meta.adapt` and as a
    learner's `inner`, where tasks still run together.

    Args:
        groups: Optimizers by pattern, or by a tuple of patterns. A pattern names a parameter or a
            submodule, and `*` in it stands for any text. A parameter belongs to the first group
            that matches it. A group whose optimizer is None is not stepped.

    Examples:
        >>> from meta.optim import SGD, Adam, Grouped
        >>> optimizer = Grouped({"embedding": None, "*.bias": SGD(0.1), "*": Adam(0.01)})
    """

    groups: Mapping[Patterns, Optimizer | None]

    def __post_init__(self) -> None:
        if not isinstance(self.groups, Mapping) or not self.groups:
            raise TypeError('groups must be a dict of optimizers, as in {"head": SGD(0.1)}.')
        for key, member in self.groups.items():
            if not all(isinstance(pattern, str) for pattern in _patterns(key)):
                raise TypeError(f"A group's key must be a name or a tuple of names, not {key!r}.")
            if member is not None:
                _require_optimizer(f"The group {key!r}", member)

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return all(member.elementwise for member in self.groups.values() if member is not None)

    def init(self, params: Params) -> State:
        state = super().init(params)
        for member, names in self._assigned(params):
            if member is not None:
                state |= member.init({name: params[name] for name in names})
        return state

    def step(self, params: Params, grads: Params, state: State) -> tuple[Params, State]:
        stepped, kept, left = dict(params), dict(state), dict(grads)
        for member, names in self._assigned(params):
            own_grads = {name: left.pop(name) for name in names if name in left}
            if member is not None:
                own_state = {name: state[name] for name in (*names, _CLOCK) if name in state}
                own, own_state = member.step({n: params[n] for n in names}, own_grads, own_state)
                stepped |= own
                # A member without a schedule hands back the old count, which must not win.
                kept |= {n: slots for n, slots in own_state.items() if slots is not state.get(n)}
        if left:
            raise ValueError(
                f"{next(iter(left))!r} has a gradient, but is in no group. Add the group "
                '"*" for the rest, with None as its optimizer to leave them as they are.'
            )
        return stepped, kept

    def _assigned(self, params: Params) -> Iterator[tuple[Optimizer | None, tuple[str, ...]]]:
        return zip(self.groups.values(), _assign(tuple(self.groups), tuple(params)), strict=True)

    def _scaled(self, factor: Scalar) -> Self:
        groups = {key: member and member._scaled(factor) for key, member in self.groups.items()}
        return self._with(groups=groups)

    def _members(self, steps: int) -> Iterator[Optimizer | None]:
        for member in self.groups.values():
            yield from [None] if member is None else member._members(steps)


@dataclass(frozen=True, eq=False)
class Scheduled(_Composite):
    """Multiplies every rate of an optimizer by a factor for each step, as torch's `LambdaLR` does.

    The state carries the count of steps. Under `MetaSGD` and `MAMLPlusPlus`, `inner` gets its rates
    as a dict by name. To give a group a tenth of them, write `Scheduled(SGD(lr), [0.1])`.

    Args:
        optimizer: Any of `meta.optim`, with groups or without.
        factors: A function of the step, which counts from 0, or a list or 1-d tensor whose last
            entry holds for all later steps. A factor that is a tensor can be learned.

    Examples:
        >>> from meta.optim import SGD, Scheduled
        >>> optimizer = Scheduled(SGD(0.1), lambda step: 0.5**step)
    """

    optimizer: Optimizer
    factors: Callable[[int], Scalar] | Sequence[Scalar] | Tensor

    def __post_init__(self) -> None:
        _require_optimizer("Scheduled", self.optimizer)
        if callable(self.factors):
            return
        is_vector = isinstance(self.factors, Tensor) and self.factors.dim() == 1
        if not (is_vector or isinstance(self.factors, Sequence)) or len(self.factors) == 0:
            raise TypeError(
                "factors must be a function of the step, or a list or 1-d tensor with an entry "
                f"for each step, not {self.factors!r}."
            )

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return self.optimizer.elementwise

    def init(self, params: Params) -> State:
        return self.optimizer.init(params)

    def step(self, params: Params, grads: Params, state: State) -> tuple[Params, State]:
        count = state[_CLOCK]["count"] if _CLOCK in state else 0
        params, state = self._at(count).step(params, grads, state)
        return params, state | {_CLOCK: {"count": count + 1}}

    def _at(self, step: int) -> Optimizer:
        factors = self.factors
        factor = factors(step) if callable(factors) else factors[min(step, len(factors) - 1)]
        require_range(f"The schedule's factor for step {step}", factor)
        return self.optimizer._scaled(factor)

    def _scaled(self, factor: Scalar) -> Self:
        return self._with(optimizer=self.optimizer._scaled(factor))

    def _members(self, steps: int) -> Iterator[Optimizer | None]:
        yield from self.optimizer._members(steps)
        for step in range(steps):
            yield from self._at(step)._members(1)


def _require_optimizer(owner: str, member: Any) -> None:
    if not isinstance(member, Optimizer):
        raise TypeError(
            f"{owner} needs one of meta.optim, such as SGD(0.1), not {member!r:.60}. "
            "meta.optim.from_torch converts one of torch's."
        )


def _patterns(key: Patterns) -> tuple[str, ...]:
    return key if isinstance(key, tuple) else (key,)


@functools.lru_cache(maxsize=64)
def _assign(keys: tuple[Patterns, ...], names: tuple[str, ...]) -> tuple[tuple[str, ...], ...]:
    """The names in each group."""
    under: dict[str, list[str]] = {}
    for name in names:
        parts = name.split(".")
        for end in range(1, len(parts) + 1):
            under.setdefault(".".join(parts[:end]), []).append(name)

    def matching(pattern: str) -> list[str]:
        found = under.get(pattern, [])
        if "*" in pattern:
            matches = re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch
            found = [name for path in under if matches(path) for name in under[path]]
        if not found and pattern != "*":
            raise ValueError(
                f"The group {pattern!r} matches no parameter that is being adapted. "
                f"The last ones are {list(names[-4:])}."
            )
        return found

    groups, taken = [], set[str]()
    for key in keys:
        matched = dict.fromkeys(name for pattern in _patterns(key) for name in matching(pattern))
        groups.append(tuple(name for name in matched if name not in taken))
        if not groups[-1] and key != "*":
            raise ValueError(f"Earlier groups take every parameter of {key!r}. Put it before them.")
        taken.update(matched)
    return tuple(groups)
