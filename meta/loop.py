"""The inner loop: a few training steps as a function of weights and data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from .optim import Optimizer, State, from_torch
from .optim.conversion import convert, holds_only
from .optim.optimizer import require_same_kind
from .params import GradientRule, Params


@overload
def adapt(
    rule: GradientRule,
    params: Mapping[str, Tensor],
    batches: Iterable[Any],
    optimizer: Optimizer | torch.optim.Optimizer,
    *,
    differentiable: bool = True,
    state: State | None = None,
    return_state: Literal[False] = False,
) -> Params: ...


@overload
def adapt(
    rule: GradientRule,
    params: Mapping[str, Tensor],
    batches: Iterable[Any],
    optimizer: Optimizer | torch.optim.Optimizer,
    *,
    differentiable: bool = True,
    state: State | None = None,
    return_state: Literal[True],
) -> tuple[Params, State]: ...


def adapt(
    rule: GradientRule,
    params: Mapping[str, Tensor],
    batches: Iterable[Any],
    optimizer: Optimizer | torch.optim.Optimizer,
    *,
    differentiable: bool = True,
    state: State | None = None,
    return_state: bool = False,
) -> Params | tuple[Params, State]:
    """Take one optimizer step for each batch, and return the final weights.

    Two calls that pass the state on equal one long call, gradients included. Between them you can
    read the weights or change the optimizer's settings. A state is a dict of tensors and numbers,
    which `torch.save` can store. One that holds another kind of optimizer's statistics is refused.

    A torch optimizer contributes its groups, its present settings and a copy of its state.
    Parameters that it does not hold are not stepped. `meta.optim.from_torch` says which are
    accepted.

    Args:
        rule: `(params, batch) -> grads`, such as `meta.LossGradient`.
        params: The starting weights. They are not changed.
        batches: One for each step.
        optimizer: One of `meta.optim`, or one of `torch.optim` that holds `params` or the
            parameters of the rule's model. It is not changed.
        differentiable: Keep the graph from the starting weights, data and rates to the result.
            Without it, or under `torch.no_grad()`, memory does not grow with the steps.
        state: The optimizer's state to go on from. It is not changed. By default one of
            `meta.optim` starts afresh, and one of `torch.optim` from its own state.
        return_state: Return `(weights, state)`.

    Examples:
        >>> import torch, meta
        >>> model = torch.nn.Linear(2, 1)
        >>> rule = meta.LossGradient(model, torch.nn.functional.mse_loss)
        >>> batch = torch.ones(4, 2), torch.zeros(4, 1)
        >>> fast = meta.adapt(rule, dict(model.named_parameters()), [batch], meta.optim.SGD(0.1))
        >>> rule.loss(fast, batch).backward()
    """
    current = dict(params)
    if isinstance(optimizer, torch.optim.Optimizer):
        optimizer, own_state = _converted(optimizer, current, rule)
        state = own_state if state is None else state
    if state is None:
        state, unchecked = optimizer.init(current), {}
    else:
        unchecked = dict(state)
    for batch in batches:
        current, state = _step(rule, current, batch, optimizer, state, differentiable)
        for name in [name for name, slots in unchecked.items() if state[name] is not slots]:
            require_same_kind(unchecked.pop(name), state[name], name)
    return (current, state) if return_state else current


def unroll(
    rule: GradientRule,
    params: Mapping[str, Tensor],
    schedule: Iterable[tuple[Any, Optimizer]],
    *,
    differentiable: bool = True,
) -> Iterator[Params]:
    """Yield the weights after each step, where each has its own `(batch, optimizer)`.

    The optimizers share one state, so they must be of one kind. Their settings may differ.
    """
    current, state = dict(params), None
    for batch, optimizer in schedule:
        if state is None:
            state = optimizer.init(current)
        current, state = _step(rule, current, batch, optimizer, state, differentiable)
        yield current


def _step(
    rule: GradientRule,
    params: Params,
    batch: Any,
    optimizer: Optimizer,
    state: State,
    differentiable: bool,
) -> tuple[Params, State]:
    with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
        return optimizer.step(params, rule(params, batch), state)


def _converted(
    optimizer: torch.optim.Optimizer, params: Params, rule: GradientRule
) -> tuple[Optimizer, State]:
    """Torch knows parameters by identity, so copies or adapted weights need the model's names."""
    model = getattr(rule, "model", None)
    if isinstance(model, nn.Module) and not holds_only(optimizer, params):
        originals = dict(model.named_parameters(remove_duplicate=False))
        if holds_only(optimizer, originals):
            return convert(optimizer, {n: originals.get(n, w) for n, w in params.items()}, {})
    return from_torch(optimizer, params)
