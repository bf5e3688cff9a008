"""MetaMonkey: a module that can be called on substitute weights."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn

from .forward import functional_forward
from .internals.modules import CHILDREN, PARAMETERS, children_of, parameters_of
from .params import Params


class ParameterTable(OrderedDict[str, Tensor]):
    """Tensors by name. Called, it is `nn.Module.parameters`, whose attribute it occupies."""

    registry: nn.Module

    def __call__(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        return self.registry.parameters(recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterTable":
        # Torch refuses to deep-copy a tensor in the middle of a graph, as adapted weights are.
        return ParameterTable(
            (name, copy.deepcopy(t, memo) if t.is_leaf else t.detach().clone().requires_grad_())
            for name, t in self.items()
        )


class MetaMonkey(nn.Module):
    """Wraps `net`: `monkey(inputs)` is its plain call, `monkey(inputs, parameters)` functional.

    `monkey.parameters` is an ordered dict that starts as `net.named_parameters()`, for the caller
    to read and reassign. It is used only when passed in. `monkey.parameters()` yields the net's
    own parameters, as for any module.

    It can replace the class of this name in gradient-inversion code. The plain call updates the
    net's running statistics, and `zero_grad` acts on the net's own parameters. `to` and
    `copy.deepcopy` cover both the net and the dict. A deep copy cuts adapted weights from their
    graph.

    Examples:
        >>> import torch, meta
        >>> monkey = meta.MetaMonkey(torch.nn.Linear(2, 1))
        >>> monkey.parameters = {name: 0 * p for name, p in monkey.parameters.items()}
        >>> monkey(torch.ones(2), monkey.parameters).abs().item()
        0.0
    """

    def __init__(self, net: nn.Module) -> None:
        if not isinstance(net, nn.Module):
            raise TypeError(f"net must be an nn.Module, not {type(net).__name__}.")
        super().__init__()
        self.net = net
        self._table = ParameterTable()
        self._last_seen: dict[str, nn.Parameter] = {}

    def forward(
        self,
        inputs: Any,
        parameters: Mapping[str, Tensor] | None = None,
        *,
        buffers: Params | None = None,
        **kwargs: Any,
    ) -> Any:
        """Call the net, through `functional_forward` if `parameters` or `buffers` is given."""
        if parameters is None and buffers is None:
            return self.net(inputs, **kwargs)
        parameters = {} if parameters is None else parameters
        return functional_forward(self.net, parameters, inputs, buffers=buffers, **kwargs)

    @property
    def parameters(self) -> ParameterTable:
        self._follow_net()
        # A shallow copy of this module, since a cycle would keep the table's graphs in memory.
        registry = self._table.registry = nn.Module()
        vars(registry).update({PARAMETERS: parameters_of(self), CHILDREN: children_of(self)})
        return self._table

    @parameters.setter
    def parameters(self, values: Mapping[str, Tensor]) -> None:
        self._table = ParameterTable(values)
        self._last_seen = dict(self.net.named_parameters())

    def _follow_net(self) -> None:
        """Keep the entries that the caller has not replaced equal to the net's parameters."""
        current = dict(self.net.named_parameters())
        for name, parameter in current.items():
            if self._table.get(name) is self._last_seen.get(name):
                self._table[name] = parameter
        for name in self._last_seen.keys() - current.keys():
            if self._table.get(name) is self._last_seen[name]:
                del self._table[name]
        self._last_seen = current

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name, value in list(self._table.items()):
            if value is not self._last_seen.get(name):
                moved = fn(value)
                if value.is_leaf and not moved.is_leaf:  # It must still collect its own .grad.
                    moved = moved.detach().requires_grad_()
                self._table[name] = moved
        return super()._apply(fn, recurse)
