"""Find by trial what a search can ask of a client's algorithm and of the defences in its steps.

That code was written for real batches. It may read the targets, or have no derivative.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.randomness import borrowed_torch_generator
from harness.observation import Observation

from .layers.domain import domain_of
from .replay import Replay
from .stand_in import norm

_ROUNDING = 1e-4


@torch.enable_grad()
def is_differentiable(seen: Observation, model: nn.Module, values: Tensor, labels: Tensor) -> bool:
    """Whether the client's round has a derivative by the values of these made-up examples."""
    values = values.clone().requires_grad_()

    def trial() -> Tensor:
        update = Replay(seen, model=model).unsent(domain_of(seen.inputs).examples(values, labels))
        (grad,) = torch.autograd.grad([t.square().sum() for t in update.values()], values)
        return grad.isfinite().all() & grad.any()

    return _holds(trial)


@torch.no_grad()
def passes_targets_on(
    seen: Observation, model: nn.Module, values: Tensor, labels: Tensor, width: int
) -> bool:
    """Whether the loss alone reads the targets, so that `width` errors can replace each."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(len(values), width, generator=generator).to(values)

    def loss_by_row(outputs: Any, taken: Tensor) -> Tensor:
        return seen.loss_fn(outputs, labels[(taken[:, None] - rows).norm(dim=2).argmin(1)])

    def update(loss_fn: Any, targets: Tensor) -> dict[str, Tensor]:
        with borrowed_torch_generator(0, rows.device):
            examples = domain_of(seen.inputs).examples(values, targets)
            return Replay(seen, model=model, loss_fn=loss_fn).unsent(examples)

    def trial() -> Tensor:
        real, replaced = update(None, labels), update(loss_by_row, rows)
        return norm({name: t - replaced[name] for name, t in real.items()}) <= _ROUNDING * norm(
            real
        )

    return _holds(trial)


def _holds(trial: Callable[[], Tensor]) -> bool:
    try:
        return bool(trial())
    except Exception:  # A plug-in may raise anything at what it was not written for.
        return False
