"""What one value of an axis sets, and how those of several axes come together."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.errors import InputError, suggest
from harness.core.registry import Component, SettingError
from harness.core.settings import laid_over, plain_name
from harness.federation.config import FederationConfig
from harness.training.rules import DPSGD

Settings = dict[str, Any]
"""A federation's, with the attack's under "attack"."""

_SHORT_NAMES = {"algorithm": "strategy", "optimizer": "training.optimizer", "defence": "defences"}
_KEYS = (*_SHORT_NAMES, *FederationConfig.model_fields, "attack")
_NAMING = re.compile(r"\.name$|(?<=\.optimizer)\.optimizer$")


@dataclass(frozen=True)
class Choice:
    """One value of one axis.

    Attributes:
        label: The user's, if there is one.
        value: As it was written, but for that label.
        settings: What it sets.
    """

    axis: str
    label: str | None
    value: Any
    settings: Settings

    @classmethod
    def of(cls, axis: str, value: Any) -> "Choice":
        label = None
        if isinstance(value, Mapping) and "label" in value:
            value = dict(value)
            label = str(value.pop("label"))
        if is_setting(axis):
            return cls(axis, label, value, _settings(axis, value, axis))
        if label is None or "name" in value:
            raise SettingError(f"grid.{axis}", f"no such setting. {_hint(axis)}")
        settings: Settings = {}
        for key, own in value.items():
            settings = laid_over(settings, _settings(key, own, f"{axis}.{key}"))
        return cls(axis, label, value, settings)

    @property
    def keys(self) -> list[str]:
        """The dotted key of everything that it sets."""
        return list(_leaves(self.settings))

    def blame(self, key: str) -> str | None:
        """The key as it stands in the grid, if this choice is what set it."""
        if not is_setting(self.axis):
            is_own = any(overlap(key, own.removesuffix(".name")) for own in self.keys)
            return f"grid.{self.axis}.{key}" if is_own else None
        if key == "error_feedback" and self.axis == "compressor" and key in self.settings:
            return f"grid.compressor.{key}"
        paths = [path_of(self.axis)]
        if self.axis == "defence" and "training" in self.settings:
            paths.append("training.rule")
        inside = (key.removeprefix(path) for path in paths if f"{key}.".startswith(f"{path}."))
        return next((f"grid.{self.axis}{rest}" for rest in inside), None)


def is_setting(axis: str) -> bool:
    """Otherwise the user made the name up, and the axis's values hold their own keys."""
    return axis.partition(".")[0] in _KEYS


def path_of(axis: str) -> str:
    first, dot, rest = axis.partition(".")
    return _SHORT_NAMES.get(first, first) + dot + rest


def overlap(first: str, second: str) -> bool:
    """Whether two dotted keys are the same, or one lies inside the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def combined(base: Settings, choices: list[Choice]) -> Settings:
    """`base` under every choice. None of them may undo another."""
    setters: dict[str, str] = {}
    settings = base
    # A component before its settings.
    for choice in sorted(choices, key=lambda own: own.axis.count(".")):
        if is_setting(choice.axis) and _holds(base, path_of(choice.axis)):
            table = "attack" if choice.axis.startswith("attack") else "federation"
            raise SettingError(f"grid.{choice.axis}", f"[{table}] sets this too. Keep one of them.")
        sets_rule = choice.axis == "defence" and "training" in choice.settings
        if sets_rule and _holds(settings, "training.rule"):
            raise SettingError("grid.defence", "dp-sgd would replace training.rule.")
        try:
            settings = _overlaid(settings, choice.settings)
        except InputError as error:
            raise SettingError(f"grid.{choice.axis}", str(error)) from None
        left = set(_leaves(settings))
        # A table's name replaces a name that stood alone.
        named = {*choice.keys, *(_NAMING.sub("", key) for key in choice.keys)}
        for key, axis in setters.items():
            if key in named or not any(f"{own}.".startswith(f"{key}.") for own in left):
                raise SettingError(f"grid.{choice.axis}", f"grid.{axis} sets {key} too.")
        setters |= dict.fromkeys(choice.keys, choice.axis)
    return settings


def as_tables(settings: Settings) -> Settings:
    """With a table for `training` and `capture`, into which a study writes."""
    settings = dict(settings)
    for key in ("training", "capture"):
        if isinstance(own := settings.get(key, {}), Component):
            settings[key] = {name: getattr(own, name) for name in own.model_fields_set}
        elif not isinstance(own, Mapping):
            raise SettingError(f"federation.{key}", "this must be a table of settings.")
    return settings


def is_dp_sgd(stage: Any) -> bool:
    return isinstance(stage, DPSGD) or name_of(stage) == "dpsgd"


def name_of(stage: Any) -> str:
    name = stage.get("name", "") if isinstance(stage, Mapping) else stage
    return plain_name(name) if isinstance(name, str) else ""


def _settings(key: str, value: Any, blamed: str) -> Settings:
    if key == "defence":
        return _defence(value, f"grid.{blamed}")
    if path_of(key).startswith("defences."):
        raise SettingError(
            f"grid.{blamed}",
            "list the defences whole, each with its settings. The settings of dp-sgd can also be "
            "axes, such as training.rule.epsilon.",
        )
    beside = {}
    if key == "optimizer" and isinstance(value, str | Mapping):
        table = {"name": value} if isinstance(value, str) else value
        if table.keys() >= {"name", "optimizer"}:
            raise SettingError(f"grid.{blamed}", "give either name or optimizer.")
        value = {"optimizer" if name == "name" else name: own for name, own in table.items()}
    elif key == "compressor" and isinstance(value, Mapping) and "error_feedback" in value:
        value = dict(value)
        beside["error_feedback"] = value.pop("error_feedback")
    for part in reversed(path_of(key).split(".")):
        value = {part: value}
    return as_tables(value | beside)


def _defence(value: Any, blamed: str) -> Settings:
    if isinstance(value, Mapping) and value.keys() == {"stages"}:
        value = value["stages"]
    settings: Settings = {"defences": []}
    for stage in value if isinstance(value, list | tuple) else [value]:
        if is_dp_sgd(stage):
            if "training" in settings:
                raise SettingError(blamed, "dp-sgd is given twice.")
            settings["training"] = {"rule": stage}
        elif name_of(stage) != "none":
            settings["defences"].append(stage)
        elif isinstance(stage, Mapping) and len(stage) > 1:
            raise SettingError(blamed, '"none" takes no settings.')
    return settings


def _overlaid(lower: Settings, upper: Settings) -> Settings:
    for key in _leaves(upper):
        *parents, _ = key.split(".")
        table: Any = lower
        for part in parents:
            table = table.get(part) if isinstance(table, Mapping) else None
            if not isinstance(table, Mapping | str | Path | list | tuple | None):
                raise InputError(f"{part} is an object, whose settings cannot be changed.")
    return laid_over(lower, upper)


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def _holds(table: Any, key: str) -> bool:
    first, _, rest = key.partition(".")
    return (
        isinstance(table, Mapping) and first in table and (not rest or _holds(table[first], rest))
    )


def _hint(axis: str) -> str:
    deeper = [path for path in FederationConfig._paths() if path.endswith(f".{axis}")]
    close = f"Did you mean {deeper[0]!r}?" if deeper else suggest(axis, _KEYS)
    return (
        f"{close} Write a component's setting by its path, as in partition.alpha. Under a name of "
        "your own, each value is a table of a label and settings."
    )
