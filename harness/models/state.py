"""Which of a model's tensors are trained, which training changes, and which are constant."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from meta import Params
from meta.internals import NormBase, version_of
from meta.internals.modules import HOOK_TABLES

from ..core.errors import InputError
from .copying import copy_model


@dataclass(frozen=True)
class Roles:
    """Names of a model's tensors. All others are constant: they never travel, and never change.

    Attributes:
        trained: Parameters that are not frozen.
        statistics: Buffers that a forward pass in training writes to, such as running means.
    """

    trained: tuple[str, ...]
    statistics: tuple[str, ...]


def find_roles(model: nn.Module, rehearse: Callable[[nn.Module], None]) -> Roles:
    """`rehearse` runs a copy of `model` as training would, to show what its own code writes to."""
    written = {
        name
        for prefix, norm in tracking_norms(model).items()
        for name, _ in norm.named_buffers(prefix, recurse=False)
    }
    if any(name not in written for name, _ in model.named_buffers()):
        copy = copy_model(model)
        before = {name: (t, version_of(t), t.clone()) for name, t in copy.named_buffers()}
        rehearse(copy)
        after = dict(copy.named_buffers(remove_duplicate=False))
        for name, (tensor, version, value) in before.items():
            now = after.get(name)
            if now is None or now.shape != value.shape:
                continue  # A cache, which cannot be averaged.
            # A write counts even if these examples left the value as it was.
            if now is not tensor or version_of(tensor) != version or not same_values(now, value):
                written.add(name)
    statistics = tuple(name for name, _ in model.named_buffers() if name in written)
    return Roles(tuple(trainable_parameters(model)), statistics)


def hooks_of(module: nn.Module) -> list[Callable[..., object]]:
    """The module's own hooks, of every kind."""
    tables = (vars(module).get(key) for key in HOOK_TABLES)
    return [h for table in tables if isinstance(table, dict) for h in table.values() if callable(h)]


def trainable_parameters(model: nn.Module) -> Params:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def named_tensors(model: nn.Module) -> Params:
    """Parameters and buffers, detached but not copied, so that writing to one changes `model`."""
    return {name: t.detach() for name, t in (*model.named_parameters(), *model.named_buffers())}


def tracking_norms(model: nn.Module) -> dict[str, NormBase]:
    """The normalisation layers that update their running statistics, in the mode that they have."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, NormBase) and module.training and module.track_running_stats
    }


def same_values(first: Tensor, second: Tensor) -> bool:
    """As `torch.equal`, for sparse tensors too, and with NaN equal to itself."""
    first, second = first.to_dense(), second.to_dense()
    if first.shape != second.shape:
        return False
    return first.equal(second) or bool(first.isclose(second.to(first), 0, 0, True).all())


def check_real(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.is_complex():
            raise InputError(
                f"{name!r} is complex, and updates are real. Keep it as a real tensor with a last "
                "dimension of 2, and call torch.view_as_complex on it in forward."
            )


def for_training(model: nn.Module) -> nn.Module:
    """`model.train()`, except for the submodules that its author put in eval mode on purpose.

    Those are the ones whose weights are all frozen, and single layers in eval mode inside a module
    in train mode. A model that was merely loaded in eval mode trains in train mode.
    """
    kept = []
    for parent in model.modules():
        for child in parent.children():
            trains = [weight.requires_grad for weight in child.parameters()]
            is_frozen = bool(trains) and not any(trains)
            is_single_layer = next(child.children(), None) is None
            if not child.training and (is_frozen or (is_single_layer and parent.training)):
                kept += [module for module in child.modules() if not module.training]
    model.train()
    for module in kept:
        module.training = False
    return model


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # Through `train` too, since some layers merge or cache weights when their mode changes.
        model.train(modes[0][1])
        for module, training in modes:
            module.training = training


@contextmanager
def unfrozen(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    frozen = [weight for weight in map(model.get_parameter, names) if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad = True
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad = False


@torch.no_grad()
def load_tensors_into(own: Params, values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        own[name].copy_(value)
