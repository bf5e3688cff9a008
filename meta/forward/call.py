"""Run a module on substitute weights."""

from collections.abc import Callable, Hashable, Mapping, MutableMapping
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..internals import buffers_of, transforms_active
from ..params import Params
from .buffers import follow_vmap, write_back
from .chain import as_chain, run_chain
from .custom_functions import refuse_second_derivatives
from .guard import Guard
from .inventory import Inventory
from .replica import Replica
from .special_modules import require_weights_without_hooks
from .stale import allow, stale_tensors
from .tensors import memory_of, tensors_in


def functional_forward(
    module: nn.Module | Callable[..., Any],
    params: Mapping[str, Tensor],
    /,
    *args: Any,
    buffers: Params | None = None,
    **kwargs: Any,
) -> Any:
    """Call `module(*args, **kwargs)` with `params` in place of its parameters.

    The output can be differentiated by `params` and by the inputs, repeatedly. The module is only
    read, so threads may share it. What cannot be done right raises, with the cause and a remedy.

    Derivatives are right up to the third order. Inputs and outputs may be of any type. Weights that
    `params` leaves out come from the module. Neither the module nor `params` changes, even after an
    exception. The call works under `torch.func.grad`, `torch.func.vmap` and `make_fx`.

    **Other methods.** A wrapper that passes a method on, as `torch.compile`'s does, gives you the
    inner module's method, so leave the wrapper's prefix out of the names. As in a plain call of the
    method, that module's own forward hooks do not run.

    **Running statistics.** The call runs on clones of the buffers. The values that it leaves in
    `buffers` are detached, so a later call treats them as constants.

    | An entry of `buffers` that | Is |
    | --- | --- |
    | is your own tensor, or one task's slice of a stack under `vmap` | written in place |
    | is missing | added |
    | shares memory with the module's buffer | replaced |
    | is expanded, needs a gradient, or is from outside the running transform | replaced |
    | is also named in `params` | untouched, and the call reads the value in `params` |

    So a whole `state_dict()` as `params` accumulates no statistics. With `grad` inside `vmap`,
    entries are replaced: return the dict from the vmapped function to keep them.

    Args:
        module: Any module, in the train or eval mode that the call should have. Or a bound method
            of one, such as `model.generate`: the names are then those of the method's module.
        params: Tensors by name: some or all of `named_parameters()`, or a whole `state_dict()`.
            One name of a tied weight stands for all. They are never written to.
        buffers: Where running statistics accumulate. Its entries override the module's buffers,
            and after a successful call it holds the new values. It may start empty. Without it,
            changes to buffers are dropped.

    Examples:
        >>> import torch, meta
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> meta.functional_forward(model, {"weight": torch.ones(1, 2)}, torch.ones(2))
        tensor([2.])
    """
    method = None
    if isinstance(module, MethodType) and isinstance(module.__self__, nn.Module):
        method, module = module, module.__self__
        require_weights_without_hooks(method)
    if not isinstance(module, nn.Module):
        raise TypeError(
            "module must be an nn.Module or a bound method of one, such as model.generate, "
            f"not {type(module).__name__}."
        )
    if type(params) is not dict or buffers is not None:
        _require_mappings(params, buffers)
    inventory = Inventory(module)
    given = inventory.substitutes(params, buffers)
    is_simple_call = method is None and len(args) == 1 and type(args[0]) is Tensor and not kwargs
    if is_simple_call and not inventory.buffer_slots and (steps := as_chain(module, given)):
        return run_chain(steps, args[0])

    held, weights = {}, {}
    for own in inventory.buffers.values():
        held[id(own)] = given.get(id(own), own).clone()
    for name, own in inventory.parameters.items():
        held[id(own)] = weights[name] = given.get(id(own), own)
    if inventory.buffers and transforms_active():
        follow_vmap(
            inventory.modules.values(), held, [*given.values(), *tensors_in((args, kwargs))]
        )

    attributes = _TensorAttributes(inventory, given)
    replica = Replica(inventory.modules.values(), held, attributes.adopt)
    run = replica[module] if method is None else replica.method(method)
    for name, value in buffers.items() if buffers else ():
        if name not in inventory.buffers:  # A buffer that is None until a forward pass sets it.
            owner, key = inventory.buffer_slots[name]
            buffers_of(replica[owner])[key] = value.clone()

    stale = stale_tensors(inventory.tensors, held, given, attributes.shared + replica.borrowed)
    allow(stale, (*args, *kwargs.values(), *weights.values()))
    with Guard(stale, weights) as guard:
        output = run(*args, **kwargs)
    if guard.met_custom_function:
        refuse_second_derivatives(output)
    if buffers is not None:
        write_back(buffers, params, inventory, replica)
    return output


class _TensorAttributes:
    """Clones unregistered tensors, which a forward may write to, unless they alias a weight."""

    def __init__(self, inventory: Inventory, given: dict[int, Tensor]) -> None:
        self.shared: list[Tensor] = []
        self._inventory, self._given = inventory, given
        self._memory: set[Hashable] | None = None

    def adopt(self, tensor: Tensor) -> Tensor:
        if self._memory is None:
            self._memory = {
                memory_of(own)
                for name, own in self._inventory.tensors.items()
                if name in self._inventory.parameters or id(own) in self._given
            }
        if tensor.requires_grad or memory_of(tensor) in self._memory:
            self.shared.append(tensor)
            return tensor
        return tensor.clone()


def _require_mappings(params: Any, buffers: Any) -> None:
    if not isinstance(params, Mapping | nn.ParameterDict):
        raise TypeError(
            f"params must map names to tensors, as dict(module.named_parameters()) does, "
            f"not be a {type(params).__name__}."
        )
    if buffers is not None and not isinstance(buffers, MutableMapping):
        raise TypeError(
            f"buffers must be a dict that can take the new values, not {type(buffers).__name__}."
        )
