"""A pretrained network as its files hold it. It is read once, and every model is a copy of it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from meta import Params

from ..core.errors import InputError, MissingExtraError
from ..core.memory import check_memory
from ..core.randomness import borrowed_torch_generator
from ..core.sharing import share_frozen
from ..models.copying import copy_model
from .calling import taking_pixels, taking_tokens
from .libraries import Network, Wanted, build_network
from .snapshot import Snapshot


@dataclass(frozen=True)
class Base:
    """A frozen network, and the names of its layers that a forward pass calls."""

    network: Network
    called: tuple[str, ...]

    def copy(self) -> nn.Module:
        """All frozen, and with its head's missing layers drawn afresh."""
        model = copy_model(self.network.model)
        for layer in map(model.get_submodule, self.network.new):
            layer.float().reset_parameters()  # type: ignore[operator]
            if isinstance(layer, nn.Linear):
                # As Hugging Face starts a head. A larger one drowns the first steps in noise.
                nn.init.normal_(layer.weight, std=0.02)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for name in self.network.head:
            for weight in model.get_submodule(name).parameters():
                weight.data = weight.data.to(torch.float32, copy=True)
        return model


@lru_cache(maxsize=1)
def read_base(snapshot: Snapshot, wanted: Wanted) -> Base:
    size = sum(file.stat().st_size for file in snapshot.files)
    check_memory(size, f"The pretrained model {snapshot.source}", "Choose a smaller one.")
    weights = {
        name: t.to(wanted.dtype, copy=True) if t.is_floating_point() else t.clone()
        for name, t in snapshot.tensors()
    }
    return _base(snapshot.source, snapshot.config, weights, wanted)


def empty_base(source: str, config: dict[str, Any], wanted: Wanted) -> Base:
    """For a file that holds every weight itself."""
    return _base(source, config, None, wanted)


def _base(source: str, config: dict[str, Any], weights: Params | None, wanted: Wanted) -> Base:
    try:
        # Only the first model is read, so reading must draw nothing from a model's seed.
        with borrowed_torch_generator(0):
            network = build_network(config, weights, wanted)
            model = share_frozen(network.model.eval().requires_grad_(False))
            return Base(network, _called_layers(copy_model(model), wanted))
    except MissingExtraError:
        raise
    except Exception as error:  # A config is anyone's, and can fail in any way.
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"The pretrained model {source} cannot be used: {cause}") from error


@torch.no_grad()
def _called_layers(model: nn.Module, wanted: Wanted) -> tuple[str, ...]:
    """Some networks only borrow a layer's weight, and would ignore an adapter on that layer."""
    names, called = {module: name for name, module in model.named_modules()}, set()
    for module in names:
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    if wanted.shape is None:
        logits = taking_tokens(model)(torch.tensor([[1, 2], [1, 3]]))
        if wanted.head == "next-token" and _differ(*logits[:, 0]):
            raise InputError("it sees the tokens that next-token asks it to predict.")
    else:
        try:
            taking_pixels(model)(torch.zeros(1, 3, *wanted.shape[1:], dtype=wanted.dtype))
        except (ValueError, RuntimeError, AssertionError) as error:
            raise InputError(
                f"it fails on images of {wanted.shape[2]}x{wanted.shape[1]}: {error} "
                "Give the dataset the size that it takes."
            ) from error
    return tuple(name for module, name in names.items() if module in called)


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool((first - second).norm() > 1e-3 * first.norm())
