"""The plainest optimizer there is."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT


class SimpleOptimizer(torch.optim.Optimizer):
    """`W -= lr * G`, with parameter groups, closures and schedulers as in any torch optimizer."""

    def __init__(self, params: ParamsT, lr: float) -> None:
        super().__init__(params, {"lr": lr})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. A negative or infinite rate, weight decay and momentum are refused."""
        lr = param_group.get("lr", self.defaults["lr"])
        if not 0 <= lr < math.inf:
            raise ValueError(f"lr must be at least 0 and finite, not {lr}.")
        for key in ("weight_decay", "momentum"):
            if param_group.get(key):
                raise ValueError(f"SimpleOptimizer cannot honour {key}. Use SGD.")
        super().add_param_group(param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Subtract each gradient times the rate, and return the loss of any `closure`."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.add_(weight.grad, alpha=-float(group["lr"]))
        return loss
