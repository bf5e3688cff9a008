"""Observations and their truth, which a run keeps in separate folders."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attacks.modality import modality_name, modality_named
from harness.core.errors import InputError
from harness.core.storage import load_tensors, save_tensors, under_prefix
from harness.modalities.inputs import INPUTS, Inputs
from harness.models.architecture import MODELS, Architecture, Blueprint
from harness.observation import Observation
from meta import Params

from .folder import RunFolder


def save_capture(
    run: RunFolder, name: str, observation: Observation, truth: Params | None, **about: Any
) -> None:
    """`about` describes the truth: its `class_names` and `credit`."""
    if truth is not None:
        about["modality"] = modality_name(observation.inputs)
        truth = modality_named(about["modality"]).without_victims_in_public(truth)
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


def fitting_blueprint(
    architecture: Architecture, inputs: Inputs, weights: Params, classes: int = 10
) -> Blueprint:
    """With as many classes as `weights` have, where the architecture takes that number."""

    def with_classes(count: int) -> Blueprint:
        return Blueprint(architecture=architecture, inputs=inputs, classes=count)

    if weights:
        for name, own in with_classes(classes).build().state_dict().items():
            stored = weights.get(name, own)
            if own.dim() and stored.dim() and len(own) == classes != len(stored) > 0:
                return with_classes(len(stored))
    return with_classes(classes)
