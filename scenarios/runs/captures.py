"""Observations and their truth, which a run keeps in separate folders."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.core.errors import InputError
from harness.core.storage import load_tensors, save_tensors, under_prefix
from harness.modalities.inputs import INPUTS
from harness.models.architecture import MODELS
from harness.observation import Observation
from meta import Params

from .folder import RunFolder
from .own_model import fitting_blueprint


def save_capture(
    run: RunFolder, name: str, observation: Observation, truth: Params | None, **about: Any
) -> None:
    """`about` describes the truth: its `class_names` and `credit`."""
    if truth is not None:
        truth = _without_victims_in_pool(truth)
        save_tensors(run.path / "truth" / f"{name}.safetensors", "truth", truth, about)
    observation.save(run.path / "observations" / f"{name}.safetensors")


def load_truth(run: RunFolder, name: str) -> tuple[Params, dict[str, Any]] | None:
    path = run.path / "truth" / f"{name}.safetensors"
    return load_tensors(path, "truth") if path.exists() else None


def load_observation(
    file: Path, model: Any = None, loss_fn: Any = None, device: torch.device | None = None
) -> Observation:
    """`model` is a module, a factory or `file.py:factory`, for a model that is not built in."""
    if model is not None and not isinstance(model, nn.Module):
        architecture = MODELS.resolve(model)
        tensors, header = load_tensors(file, "observation")
        if "inputs" not in header:
            raise InputError(f"{file} is a damaged observation: it describes no inputs.")
        inputs, weights = INPUTS.resolve(header["inputs"]), under_prefix("weights", tensors)
        model = fitting_blueprint(architecture, inputs, weights).build()
    observation = Observation.load(file, model=model, loss_fn=loss_fn)
    if device is None or device == next(observation.model.parameters()).device:
        return observation
    labels, statistics = observation.labels, observation.statistics
    return dataclasses.replace(
        observation,
        model=observation.model.to(device),
        labels=None if labels is None else labels.to(device),
        statistics=statistics and {name: t.to(device) for name, t in statistics.items()},
    )


def _without_victims_in_pool(truth: Params) -> Params:
    """A dataset may hold one picture in both of its splits."""
    if "public/pool" not in truth:
        return truth
    pool = truth["public/pool"].cpu()
    pixels = (pool / 255 if pool.dtype == torch.uint8 else pool).flatten(1).float()
    victims = truth["inputs"].cpu().flatten(1).float()
    differences = torch.cdist(pixels, victims, p=float("inf"))
    return truth | {"public/pool": pool[(differences > 1e-6).all(1)]}
