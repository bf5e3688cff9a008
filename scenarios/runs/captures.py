"""Observations, their membership questions and their truth, which a run keeps apart."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch import nn

from attacks.modality import modality_name, modality_named
from harness.core.errors import InputError
from harness.core.storage import START_AGAIN, load_tensors, save_tensors, under_prefix, with_prefix
from harness.federation.candidates import QUESTION
from harness.modalities.inputs import INPUTS, Inputs
from harness.models.architecture import MODELS, Architecture, Blueprint
from harness.observation import Observation
from harness.pretrained.architecture import Pretrained
from meta import Params

from .folder import RunFolder

_PUBLIC = "public"


def save_capture(
    run: RunFolder, name: str, observation: Observation, truth: Params | None, **about: Any
) -> None:
    """`about` describes the truth: its `class_names` and `credit`."""
    if truth is not None:
        _save_question(run, name, under_prefix(QUESTION, truth))
        truth = {key: t for key, t in truth.items() if not key.startswith(f"{QUESTION}/")}
        about["modality"] = modality_name(observation.inputs)
        truth = modality_named(about["modality"]).without_victims_in_public(truth)
        save_tensors(run.path / "truth" / f"{name}.safetensors", "truth", truth, about)
    observation.save(run.path / "observations" / f"{name}.safetensors", standalone=False)


def load_truth(run: RunFolder, name: str) -> tuple[Params, dict[str, Any]] | None:
    path = run.path / "truth" / f"{name}.safetensors"
    return load_tensors(path, "truth") if path.exists() else None


def load_question(run: RunFolder, name: str) -> Params:
    """A message's `candidates/` and `public/` examples, or nothing if it has no membership trial.

    It does not say which candidates are members.
    """
    if not _question_file(run, name).exists():
        return {}
    question: Params = {}
    for part, file in (("candidates", name), ("public", _PUBLIC)):
        tensors, header = load_tensors(_question_file(run, file), "question", START_AGAIN)
        question |= with_prefix(part, tensors | {n: tensors[n] / 255 for n in header["as_bytes"]})
    return question


def _save_question(run: RunFolder, name: str, question: Params) -> None:
    if not question:
        return
    if not _question_file(run, _PUBLIC).exists():
        _save_compactly(_question_file(run, _PUBLIC), under_prefix("public", question))
    _save_compactly(_question_file(run, name), under_prefix("candidates", question))


def _question_file(run: RunFolder, name: str) -> Path:
    return run.path / "questions" / f"{name}.safetensors"


def _save_compactly(file: Path, tensors: Params) -> None:
    """Pixels that were bytes, and zeros and ones, take a byte each."""
    floats = {name: t for name, t in tensors.items() if t.dtype == torch.float32}
    rounded = {name: (255 * t).round().clamp(0, 255).byte() for name, t in floats.items()}
    exact = {name: t for name, t in rounded.items() if torch.equal(t / 255, floats[name])}
    save_tensors(file, "question", tensors | exact, {"as_bytes": list(exact)})


def load_observation(
    file: Path, model: Any = None, loss_fn: Any = None, device: torch.device | None = None
) -> Observation:
    """`model` is a module, a factory or `file.py:factory`, for a model that is not built in.

    A pretrained one says where the base is now.
    """
    base, is_named = None, model is not None and not isinstance(model, nn.Module)
    architecture = MODELS.resolve(model) if is_named else None
    if isinstance(architecture, Pretrained):
        base, model = architecture.source, None
    elif architecture is not None:
        tensors, header = load_tensors(file, "observation")
        if "inputs" not in header:
            raise InputError(f"{file} is a damaged observation: it describes no inputs.")
        inputs, weights = INPUTS.resolve(header["inputs"]), under_prefix("weights", tensors)
        stored = header.get("blueprint")
        defences = stored.get("defences", ()) if isinstance(stored, dict) else ()
        model = fitting_blueprint(architecture, inputs, weights, defences=defences).build()
    observation = Observation.load(file, model=model, loss_fn=loss_fn, base=base)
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
    architecture: Architecture,
    inputs: Inputs,
    weights: Params,
    classes: int = 10,
    defences: Any = (),
) -> Blueprint:
    """With as many classes as `weights` have, where the architecture takes that number."""

    def with_classes(count: int) -> Blueprint:
        return Blueprint(architecture=architecture, inputs=inputs, classes=count, defences=defences)

    if weights:
        for name, own in with_classes(classes).build().state_dict().items():
            stored = weights.get(name, own)
            if own.dim() and stored.dim() and len(own) == classes != len(stored) > 0:
                return with_classes(len(stored))
    return with_classes(classes)
