"""Build a model around the user's checkpoint, and check it on the user's images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, PositiveFloat, PositiveInt
from torch import Tensor, nn

from harness.channel.defences import Defence
from harness.core.errors import InputError
from harness.core.randomness import borrowed_torch_generator
from harness.modalities.images.inputs import ImageInput
from harness.modalities.inputs import Inputs
from harness.models.architecture import Architecture, Blueprint
from harness.models.copying import copy_model
from harness.models.weights import load_weights, read_weights

from ..runs.captures import fitting_blueprint


def _listed(value: Any) -> Any:
    """One number, or several as a person types them: `0.5,0.4,0.4`."""
    if isinstance(value, str):
        return value.strip("[]() ").replace(",", " ").split()
    return (value,) if isinstance(value, int | float) else value


def _shape(value: Any) -> Any:
    sizes = _listed(value.lower().replace("x", ",") if isinstance(value, str) else value)
    if not isinstance(sizes, list | tuple) or len(sizes) != 3:
        raise ValueError(f"must be channels, height and width, such as 3x32x32, not {value!r}.")
    return sizes


Shape = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_shape)]
Mean = Annotated[tuple[float, ...], BeforeValidator(_listed)]
Std = Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed)]
Labels = Annotated[tuple[int | float, ...], BeforeValidator(_listed)]


def build_model(
    architecture: Architecture,
    inputs: Inputs,
    weights: Path | None,
    *,
    classes: int,
    seed: int = 0,
    defences: Sequence[Defence] = (),
) -> tuple[nn.Module, Blueprint]:
    """The model at `weights`, or untrained without them. A checkpoint overrules `classes`."""
    stored = read_weights(weights) if weights else {}
    blueprint = fitting_blueprint(architecture, inputs, stored, classes)
    blueprint = Blueprint(**dict(blueprint) | {"defences": defences})
    model = blueprint.build(seed)
    if weights:
        load_weights(model, weights, architecture.base())
    return model, blueprint


@torch.no_grad()
def logits_of(model: nn.Module, inputs: ImageInput, pixels: Tensor) -> Tensor:
    """In eval mode. A model that is no classifier of these images is refused."""
    model = copy_model(model).eval()
    try:
        with borrowed_torch_generator(0):
            logits = model(inputs.normalise(pixels))
    except (RuntimeError, ValueError, TypeError, AssertionError) as error:
        shape = "x".join(map(str, inputs.shape))
        raise InputError(
            f"model: it fails on images of shape {shape}: {error}. "
            "Give the shape that it takes, as in --shape 3x32x32."
        ) from error
    if not isinstance(logits, Tensor) or logits.dim() not in (1, 2) or len(logits) != len(pixels):
        raise InputError(
            "model: it must return a row of logits for each image. For another output, make the "
            "Observation in Python, with loss_fn."
        )
    return logits.reshape(len(pixels), -1)


def check_labels(labels: Tensor, classes: int) -> None:
    if outside := labels[(labels < 0) | (labels >= classes)].tolist():
        raise InputError(f"An image has label {outside[0]}, and the model has {classes} classes.")
