"""Find the tensors through which a copy could still reach the values that were replaced."""

from collections.abc import Iterable

from torch import Tensor

from .tensors import leaves_behind, memory_of

Forbidden = dict[int, tuple[str, str]]
"""By a tensor's id, why it may not be read: a message, and the weight's name to put in it."""

_REACHED_DIRECTLY = (
    "The forward pass reads the module's own {!r}, not its substitute, through a reference that "
    "cannot be redirected, such as a global or a helper object. Reach it through `self`, or make "
    "the helper an nn.Module."
)
_COMPUTED_EARLIER = (
    "The forward pass reads a stored tensor that was made from the module's own {!r}, so it would "
    "ignore the substitute. Compute it inside forward(), or store `.detach().clone()` of it if it "
    "is meant to be a constant."
)


def stale_tensors(
    own: dict[str, Tensor], held: dict[int, Tensor], given: dict[int, Tensor], loose: list[Tensor]
) -> Forbidden:
    """The error to give if the forward pass reads each such tensor, by the tensor's id.

    Args:
        own: The module's parameters and buffers.
        held: What the copy holds for each of those, by id.
        given: The part of `held` that the caller chose.
        loose: Unregistered tensors that the copy shares with the module.
    """
    stale: Forbidden = {
        id(tensor): (_REACHED_DIRECTLY, name)
        for name, tensor in own.items()
        if held[id(tensor)] is not tensor
    }
    if loose:
        replaced = {n: t for n, t in own.items() if given.get(id(t), t) is not t}
        by_memory = {memory_of(tensor): name for name, tensor in replaced.items()}
        by_id = {id(tensor): name for name, tensor in replaced.items()}
        for tensor in loose if replaced else ():
            name = by_memory.get(memory_of(tensor)) or _source(tensor, by_id)
            if name:
                stale.setdefault(id(tensor), (_COMPUTED_EARLIER, name))
    return stale


def allow(stale: Forbidden, deliberate: Iterable[object]) -> None:
    """Clear the tensors that the caller passed in, as their use is meant."""
    for value in deliberate:
        stale.pop(id(value), None)


def _source(tensor: Tensor, names: dict[int, str]) -> str | None:
    return next((names[id(leaf)] for leaf in leaves_behind(tensor) if id(leaf) in names), None)
