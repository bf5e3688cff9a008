"""Find the dense layer that a defence acts on."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from meta.internals import NormBase

from ...core.errors import InputError, suggest
from ...core.randomness import borrowed_torch_generator
from ...modalities.inputs import Inputs
from ...models.copying import copy_model

# The layers of a Sequential are called by number.
LayerName = Annotated[str | None, BeforeValidator(lambda v: str(v) if type(v) is int else v)]


def named_dense_layers(model: nn.Module, chosen: str | None, defence: str) -> dict[str, nn.Linear]:
    """The one called `chosen`, or else all."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    if not layers:
        raise InputError(f"defences: {defence} acts on an nn.Linear, and this model has none.")
    if chosen is not None and chosen not in layers:
        raise InputError(
            f"defences: the model has no nn.Linear called {chosen!r} for {defence}. "
            f"{suggest(chosen, layers)}"
        )
    return layers if chosen is None else {chosen: layers[chosen]}


@torch.no_grad()
def dense_layers(
    model: nn.Module, inputs: Inputs, chosen: str | None, defence: str
) -> dict[str, nn.Linear]:
    """Those of the `named_dense_layers` that the model calls, in that order."""
    layers = named_dense_layers(model, chosen, defence)
    device = next(iter(layers.values())).weight.device
    if device.type == "meta":  # Only a built-in model is rehearsed, and it defines them in order.
        return layers
    trial = copy_model(model).eval()
    with borrowed_torch_generator(0, device), calls_of(trial, layers) as calls:
        try:
            trial(_like_weights(inputs.placeholder(), next(iter(layers.values())).weight))
        except Exception as error:
            raise InputError(
                f"model: it fails on examples of the shape {inputs.example_shape}: {error}"
            ) from error
    if not calls:
        raise InputError(f"defences: the model never calls {min(layers)!r}, which {defence} needs.")
    return {name: layers[name] for name, _ in calls}


@contextmanager
def calls_of(model: nn.Module, layers: Iterable[str]) -> Iterator[list[tuple[str, Tensor]]]:
    """The name and the input of each call of these layers, with dropout and the like turned off."""
    calls: list[tuple[str, Tensor]] = []

    def record(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append((name, (*args, *kwargs.values())[0].clone()))

    with ExitStack() as undo:
        for name in layers:
            register = model.get_submodule(name).register_forward_pre_hook
            undo.enter_context(register(partial(record, name), with_kwargs=True))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training &= isinstance(module, NormBase)
        yield calls


def _like_weights(placeholder: Any, weight: Tensor) -> Any:
    is_real = isinstance(placeholder, Tensor) and placeholder.is_floating_point()
    return placeholder.to(weight if is_real else weight.device)
