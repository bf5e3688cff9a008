"""What a cell is called on each axis."""

from collections.abc import Mapping
from typing import Any

from harness.channel.compressor import COMPRESSORS
from harness.channel.defences import DEFENCES
from harness.core.registry import Component, Registry
from harness.data.dataset import DATASETS
from harness.federation.config import FederationConfig
from harness.federation.strategies import STRATEGIES
from harness.models.architecture import MODELS
from harness.models.custom import FileModel
from harness.training.optimizers import OptimizerConfig
from harness.training.rules import DPSGD, RULES

DESCRIBED = {
    "dataset": ("dataset",),
    "model": ("model",),
    "algorithm": ("strategy",),
    "optimizer": ("training.optimizer",),
    "compressor": ("compressor", "error_feedback"),
    "defence": ("defences", "training.rule"),
}
"""The settings behind each of `usual_labels`."""


def value_label(value: Any) -> str:
    """For a value that the user gave no label."""
    if isinstance(value, Component):
        given = {key: getattr(value, key) for key in sorted(value.model_fields_set)}
        value = {"name": type(value).__name__, **given}
    if isinstance(value, Mapping):
        parts = (("" if k == "name" else f"{k}=") + value_label(v) for k, v in value.items())
        return " ".join(parts) or "default"
    if isinstance(value, list | tuple):
        return " + ".join(map(value_label, value)) or "none"
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def usual_labels(config: FederationConfig) -> dict[str, str]:
    stages = [_label(DEFENCES, defence) for defence in config.defences]
    if isinstance(config.training.rule, DPSGD):
        stages.insert(0, _label(RULES, config.training.rule))
    feedback = " with feedback" if config.error_feedback else ""
    return {
        "dataset": _label(DATASETS, config.dataset),
        "model": _label(MODELS, config.model),
        "algorithm": _label(STRATEGIES, config.strategy),
        "optimizer": _optimizer_label(config.training.optimizer),
        "compressor": _label(COMPRESSORS, config.compressor) + feedback,
        "defence": " + ".join(stages) or "none",
    }


def _optimizer_label(config: OptimizerConfig) -> str:
    others = config.model_dump(exclude={"optimizer", "learning_rate"}, exclude_defaults=True)
    named = [f"{key}={value:g}" for key, value in others.items()]
    return " ".join([config.optimizer, f"{config.learning_rate:g}", *named])


def _label(registry: Registry[Any], component: Component) -> str:
    """Its name and the settings that were given; for one that reads a file, the file's name."""
    if isinstance(component, FileModel):
        return f"{component.path.name}:{component.factory}"
    if (path := getattr(component, "path", None)) and registry is DATASETS:
        return str(path.name)
    described = registry.describe(component)
    given = []
    for key in (key for key in described if key in component.model_fields_set):
        value = described[key]
        if isinstance(inner := getattr(component, key), Component) and isinstance(value, Mapping):
            value = (
                f"({value_label({k: v for k, v in value.items() if k in inner.model_fields_set})})"
            )
        given.append(f"{key}={value}")
    return " ".join([described["name"], *given])
