"""What `torch.func` is doing now, and ways in and out of `vmap` that skip its argument checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.func import debug_unwrap

from .lookup import find, trial, unsupported

_are_active = find("torch._C._are_functorch_transforms_active")
_is_batched = find("torch._C._functorch.is_batchedtensor")
_level_of = find("torch._C._functorch.maybe_get_level")
_current_level = find("torch._C._functorch.maybe_current_level")
_add_batch_dim = find("torch._C._functorch._add_batch_dim")
_remove_batch_dim = find("torch._C._functorch._remove_batch_dim")
_unwrap_batched = find("torch._C._functorch._unwrap_batched")
_pop_transform = find("torch._C._functorch.pop_dynamic_layer_stack")
_push_transform = find("torch._C._functorch.push_dynamic_layer_stack")
_running_transforms = find("torch._C._functorch.get_interpreter_stack")
_GRAD = find("torch._C._functorch.TransformType.Grad")
_enter_vmap = find("torch._C._functorch._vmap_increment_nesting")
_leave_vmap = find("torch._C._functorch._vmap_decrement_nesting")

unwrapped: Callable[[Tensor], Tensor] = debug_unwrap
"""The plain tensor inside the wrappers of `torch.func`, to look at and not to compute with."""


class _RefusedByTransforms(torch.autograd.Function):
    """`torch.func` is documented to refuse a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _is_function_refused() -> bool:
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


@trial
def _reports_transforms() -> bool:
    return not _are_active() and torch.func.functionalize(lambda: _are_active())()


transforms_active: Callable[[], bool] = (
    _are_active if _reports_transforms() else _is_function_refused
)
"""Whether this thread is inside a `torch.func` transform."""


@trial
def _lists_transforms() -> bool:
    inside = torch.func.functionalize(lambda: [each.key() for each in _running_transforms()])()
    return not _running_transforms() and len(inside) == 1 and type(inside[0]) is type(_GRAD)


def grad_transform_active() -> bool:
    """Whether `torch.func.grad`, or its like, encloses this call at any depth."""
    if _lists_transforms():
        return any(each.key() == _GRAD for each in _running_transforms() or ())
    fresh = torch.empty(0)  # `vmap` leaves a new tensor bare, and the other transforms wrap it.
    return unwrapped(fresh) is not fresh


@trial
def _knows_levels() -> bool:
    seen = []

    def inner(row: Tensor, item: Tensor) -> Tensor:
        seen.extend([_level_of(row), _level_of(item), _current_level(), _is_batched(item)])
        return item

    plain = torch.zeros(2, 3)
    torch.vmap(lambda row: torch.vmap(lambda item: inner(row, item))(row))(plain)
    outer, own, current, is_batched = seen
    return _level_of(plain) < outer < own == current and is_batched and not _is_batched(plain)


def vmap_levels(tensor: Tensor) -> tuple[int, ...]:
    """A key that is empty outside `vmap`, and equal only for tensors of the same `vmap`s."""
    if unwrapped(tensor).dim() == tensor.dim():
        return ()
    if not _knows_levels():
        return (id(tensor),)
    levels = []
    while (inner := debug_unwrap(tensor, recurse=False)) is not tensor:
        if _is_batched(tensor):
            levels.append(_level_of(tensor))
        tensor = inner
    return tuple(levels)


def is_from_outside(target: Tensor, value: Tensor) -> bool:
    """Whether `value` belongs to a transform that `target` was made outside of."""
    if unwrapped(value) is value:
        return False
    if not _knows_levels():
        raise unsupported("Updating buffers= in place under torch.func", "functorch's levels")
    return _level_of(target) < _level_of(value)


def as_stacks(operation: Callable[..., Tensor], *tensors: Tensor | None, dim: int = 0) -> Tensor:
    """Run a vmapped operation as one plain call on tensors that lead with the task dimension.

    `is_vmapped` must hold for the first tensor. The output has its tasks along `dim`.
    """
    level = _current_level()
    transform = _pop_transform()
    try:
        stacks: list[Any] = []
        for tensor in tensors:
            if tensor is not None:
                tensor, axis = _unwrap_batched(tensor, level)
                if axis is None:
                    tensor = tensor.expand(len(stacks[0]), *tensor.shape)
                elif axis:
                    tensor = tensor.movedim(axis, 0)
            stacks.append(tensor)
        output = operation(*stacks)
    finally:
        _push_transform(transform)
    return _add_batch_dim(output, dim, level)


@trial
def _reaches_stacks() -> bool:
    def product(task: Tensor, shared: Tensor) -> Tensor:
        return as_stacks(lambda a, b: (a * b).t(), task, shared, dim=1)

    stack, shared = torch.arange(6.0).view(2, 3), torch.tensor([1.0, -2.0])
    found = torch.vmap(product, (1, None))(stack, shared)
    return _knows_levels() and torch.equal(found, stack.t() * shared)


def is_vmapped(*tensors: Tensor | None) -> bool:
    """Whether the innermost transform is a `vmap` over each tensor, which `as_stacks` can undo."""
    if not transforms_active() or torch.compiler.is_compiling() or not _reaches_stacks():
        return False
    level = _current_level()
    for tensor in tensors:
        if tensor is not None and not (_is_batched(tensor) and _level_of(tensor) == level):
            return False
    return True


TreeMap = Callable[[Callable[[Tensor], Any], Any], Any]


def _direct_vmap(function: Callable[..., Any], size: int, args: Any, each: TreeMap) -> Any:
    level = _enter_vmap(size, "different")
    try:
        outputs = function(*each(lambda x: _add_batch_dim(x, 0, level), args))
        return each(lambda x: _remove_batch_dim(x, level, size, 0), outputs)
    finally:
        _leave_vmap()


@trial
def _enters_vmap() -> bool:
    stack = torch.arange(6.0).view(2, 3)
    expected = torch.vmap(torch.sum)(stack)  # It also loads the rules that torch keeps in Python.
    (found,) = _direct_vmap(lambda x: [x.sum()], 2, [stack], lambda f, xs: [f(x) for x in xs])
    return torch.equal(found, expected) and not transforms_active()


def vmap(function: Callable[..., Any], size: int, args: Any, each: TreeMap) -> Any:
    """`torch.vmap(function, randomness="different")(*args)` over the tensors that `each` visits."""
    if _enters_vmap():
        return _direct_vmap(function, size, args, each)
    inputs: list[Tensor] = []
    each(inputs.append, args)
    shapes = []

    def on_lists(_: Tensor, inputs: list[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        outputs: list[Tensor] = []
        shapes.append(function(*each(lambda _: next(given), args)))
        each(outputs.append, shapes[0])
        return outputs

    # The empty stack gives the size where `args` holds no tensor.
    found = iter(torch.vmap(on_lists, randomness="different")(torch.empty(size, 0), inputs))
    return each(lambda _: next(found), shapes[0])
