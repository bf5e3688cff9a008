"""What a module holds, by name, and whether given values can stand in for it."""

import difflib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..internals import transforms_active
from ..internals.modules import BUFFERS, CHILDREN, PARAMETERS, require_registries
from .special_modules import SUSPECT_CLASSES, require_supported
from .tensors import memory_of


class Inventory:
    """A module's submodules and tensors. A shared one is listed under each of its names."""

    def __init__(self, root: nn.Module) -> None:
        self.modules: dict[int, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.buffer_slots: dict[str, tuple[nn.Module, str]] = {}
        self._changes_dtype = False
        require_registries()
        self._visit(root, "", ())
        self.tensors = self.parameters | self.buffers

    def _visit(self, module: nn.Module, prefix: str, ancestors: tuple[int, ...]) -> None:
        if issubclass(type(module), SUSPECT_CLASSES):
            require_supported(module, prefix)
        self.modules[id(module)] = module
        state = module.__dict__
        for key, parameter in state[PARAMETERS].items():
            if parameter is not None:
                self.parameters[prefix + key] = parameter
                if type(parameter) is not nn.Parameter and is_lazy(parameter):
                    require_supported(module, prefix)
        for key, buffer in state[BUFFERS].items():
            self.buffer_slots[prefix + key] = module, key
            if buffer is not None:
                self.buffers[prefix + key] = buffer
                if type(buffer) is not Tensor and is_lazy(buffer):
                    require_supported(module, prefix)
        if children := state[CHILDREN]:
            ancestors += (id(module),)
            for key, child in children.items():
                if child is not None and id(child) not in ancestors:
                    self._visit(child, f"{prefix}{key}.", ancestors)

    def substitutes(
        self, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor] | None
    ) -> dict[int, Tensor]:
        """The checked values, by the id of the tensor that each replaces. `params` wins."""
        chosen = self._resolve(params, self.tensors, "params", "parameter or buffer")
        if buffers:
            chosen = self._resolve(buffers, self.buffer_slots, "buffers", "buffer") | chosen
        if self._changes_dtype:
            self._require_one_precision(chosen)
        return chosen

    def _resolve(
        self, given: Mapping[str, Tensor], known: Collection[str], argument: str, kind: str
    ) -> dict[int, Tensor]:
        chosen: dict[int, Tensor] = {}
        for name, value in given.items():
            if name not in known:
                raise KeyError(self._unknown(name, known, argument, kind))
            if not isinstance(value, Tensor):
                raise TypeError(
                    f"{argument}[{name!r}] must be a tensor, not {type(value).__name__}."
                )
            own = self.tensors.get(name)
            if own is None:
                continue
            if value.shape != own.shape:
                raise ValueError(
                    f"{argument}[{name!r}] has shape {tuple(value.shape)}, but the module's has "
                    f"shape {tuple(own.shape)}. To run a stack of values, use torch.func.vmap."
                )
            if value.dtype is not own.dtype:
                self._changes_dtype = True
            earlier = chosen.setdefault(id(own), value)
            if earlier is not value and not _interchangeable(earlier, value):
                tied = [repr(other) for other in given if self.tensors.get(other) is own]
                raise ValueError(
                    f"{' and '.join(tied)} are tied in the module, but {argument} gives them "
                    "different values, or separate tensors that need gradients. Pass one of the "
                    "names, as named_parameters() does, or the same tensor for all."
                )
        return chosen

    def _unknown(self, name: str, known: Collection[str], argument: str, kind: str) -> str:
        if str(name).endswith("_extra_state"):
            return f"{name!r} is extra state, which cannot be substituted. Leave it out."
        root = type(next(iter(self.modules.values()))).__name__
        message = f"{argument} names {name!r}, which is not a {kind} of the {root}."
        if name in self.parameters:
            return f"{message} It is a parameter: pass it in params."
        nearest = difflib.get_close_matches(str(name), list(known), n=1, cutoff=0)
        return f"{message} The nearest name is {nearest[0]!r}." if nearest else message

    def _require_one_precision(self, chosen: Mapping[int, Tensor]) -> None:
        """Another dtype is fine for the whole module. For a part, it is a slip."""
        for name, own in self.tensors.items():
            value = chosen.get(id(own), own)
            if value.dtype == own.dtype:
                continue
            alike = (other for other in self.tensors.values() if other.dtype == own.dtype)
            if not (own.is_floating_point() and value.is_floating_point()) or any(
                chosen.get(id(other), other).dtype != value.dtype for other in alike
            ):
                raise TypeError(
                    f"The value for {name!r} is {value.dtype}, but the module's is {own.dtype}. "
                    "Convert the value or the module with .to(dtype)."
                )


def _interchangeable(first: Tensor, second: Tensor) -> bool:
    """Whether `second` can be dropped: a gradient that it needs would never arrive."""
    if first.requires_grad or second.requires_grad:
        return False
    place = first.storage_offset(), first.stride()
    if memory_of(first) == memory_of(second) and place == (
        second.storage_offset(),
        second.stride(),
    ):
        return True
    return not transforms_active() and torch.equal(first, second)
