"""Step half-precision weights in float32.

In float16, Adam's epsilon and small squared gradients round to zero. In either half type, so does a
step that is small beside its weight.

Micikevicius et al., "Mixed Precision Training", 2018.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from meta.optim import HALF_PRECISION

Group = dict[str, Any]


class MasterWeights(Optimizer):
    """Runs the optimizer that `build` makes on float32 copies, and rounds them into the weights."""

    def __init__(self, groups: list[Group], build: Callable[[list[Group]], Optimizer]) -> None:
        self.inner = build([_with_masters(group) for group in groups])
        super().__init__(groups, self.inner.defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if len(self.param_groups) > len(self.inner.param_groups):
            self.inner.add_param_group(_with_masters(param_group))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else torch.enable_grad()(closure)()
        _copy_settings(self, self.inner)
        for weight, master in self._pairs():
            # A weight that was written to since the last step overrules its copy.
            master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight))
            master.grad = None if weight.grad is None else weight.grad.float()
        self.inner.step()
        for weight, master in self._pairs():
            weight.copy_(master)
            master.grad = None
        return loss

    def state_dict(self) -> dict[str, Any]:
        _copy_settings(self, self.inner)
        return self.inner.state_dict() | {"masters": [master for _, master in self._pairs()]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict({k: v for k, v in state_dict.items() if k != "masters"})
        _copy_settings(self.inner, self)
        for (_, master), stored in zip(self._pairs(), state_dict.get("masters", ()), strict=False):
            master.copy_(stored)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"inner": self.inner}

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for own, inner in zip(self.param_groups, self.inner.param_groups, strict=True):
            pairs = zip(own["params"], inner["params"], strict=True)
            yield from ((weight, master) for weight, master in pairs if weight is not master)


def _with_masters(group: Group) -> Group:
    masters = [w.detach().float() if w.dtype in HALF_PRECISION else w for w in group["params"]]
    return group | {"params": masters}


def _copy_settings(source: Optimizer, target: Optimizer) -> None:
    for given, group in zip(source.param_groups, target.param_groups, strict=True):
        group.update(given | {"params": group["params"]})
