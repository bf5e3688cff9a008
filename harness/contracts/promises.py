"""What the contract suites share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from meta import Params

from ..core.registry import Registry
from ..federation.config import FederationConfig
from ..federation.federation import Federation
from ..modalities.examples import Examples
from ..modalities.images.examples import ImageExamples

Result = TypeVar("Result")


def promise(is_kept: object, sentence: str) -> None:
    if not is_kept:
        raise AssertionError(sentence)


def alike(first: Mapping[str, Tensor], second: Mapping[str, Tensor], tolerance: float = 0) -> bool:
    return layout(first) == layout(second) and all(
        torch.allclose(tensor, second[name], 10 * tolerance, tolerance)
        for name, tensor in first.items()
    )


def layout(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


def copied(tensors: Mapping[str, Tensor]) -> Params:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def under_global_seed(seed: int, call: Callable[[], Result]) -> Result:
    """A result that differs between two such seeds drew from torch's global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return call()


def true_guess(federation: Federation) -> tuple[Examples, Tensor]:
    """The first client's examples as an attacker's guess, and the pixels to differentiate by."""
    own = federation.draw(0, 1)
    assert isinstance(own, ImageExamples)
    pixels = own.pixels().clone().requires_grad_()
    return replace(own, images=pixels), pixels


def depends_on(tensors: Params, inputs: Tensor) -> bool:
    """Whether a gradient flows from `tensors` back to `inputs`."""
    total = torch.stack([tensor.square().sum() for tensor in tensors.values()]).sum()
    grads = torch.autograd.grad(total, inputs, allow_unused=True) if total.requires_grad else [None]
    return grads[0] is not None and bool(grads[0].any())


def check_settings(registry: Registry[Any], component: Any) -> None:
    """A run stores a registered component by its name and settings."""
    if registry.holds(component):
        promise(
            registry.resolve(registry.describe(component)) == component,
            "Its settings must be plain values, which come back equal from JSON.",
        )


def small_federation(**settings: Any) -> Federation:
    """Four clients with twelve digits each, and a model with one hidden layer."""
    training = {"batch_size": 4, "optimizer": {"learning_rate": 0.05}}
    usual = {"clients": 4, "max_examples": 12, "model": {"name": "mlp", "widths": [8]}}
    return Federation(FederationConfig(**usual | {"training": training} | settings))
