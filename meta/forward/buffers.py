"""Give a call its own buffers, and hand their new values back to the caller."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from ..internals import NormBase, buffers_of
from ..internals.transforms import is_from_outside, vmap_levels
from ..params import Params
from .inventory import Inventory
from .replica import Replica
from .tensors import memory_of


def follow_vmap(modules: Iterable[nn.Module], held: dict[int, Tensor], among: list[Tensor]) -> None:
    """Give running statistics the vmapped dimensions of `among`, so each task updates its own."""
    norms = [m for m in modules if isinstance(m, NormBase) and m.training]
    if not norms:
        return
    # One tensor for each nesting level stands for the others there.
    levels = {vmap_levels(tensor): tensor for tensor in among}
    levels.pop((), None)
    for norm in norms if levels else ():
        for own in norm.running_mean, norm.running_var:
            if own is not None:
                value = held[id(own)]
                for tensor in levels.values():
                    value = value + tensor.new_zeros((), dtype=value.dtype, device=value.device)
                held[id(own)] = value


def write_back(
    buffers: Params, params: Mapping[str, Tensor], inventory: Inventory, replica: Replica
) -> None:
    """Put the copy's buffers into `buffers`, except those that `params` names."""
    read_only = {id(own) for name, own in inventory.buffers.items() if name in params}
    untouchable = {memory_of(own) for own in inventory.buffers.values()}
    untouchable |= {memory_of(params[name]) for name in inventory.buffers if name in params}
    for name, (module, key) in inventory.buffer_slots.items():
        value = buffers_of(replica[module]).get(key)
        if value is None or id(inventory.buffers.get(name)) in read_only:
            continue
        value, target = value.detach(), buffers.get(name)
        if target is None or memory_of(target) in untouchable or not _overwrite(target, value):
            # A clone, since a checkpoint's recomputation updates the copy's buffers again.
            buffers[name] = value.clone()


def _overwrite(target: Tensor, value: Tensor) -> bool:
    if target.requires_grad or (target.shape, target.dtype) != (value.shape, value.dtype):
        return False
    if is_from_outside(target, value):
        return False
    try:
        target.copy_(value)
    except RuntimeError:  # An expanded or inference tensor, or one that vmap does not batch.
        return False
    return True
