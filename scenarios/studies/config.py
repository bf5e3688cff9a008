"""The settings of a study."""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from harness.core.registry import Component, SettingError

MAX_RUNS = 1000
AXES = ("dataset", "model", "algorithm", "optimizer", "compressor", "defence")
"""Every cell has a label for each of these, whether or not the grid names it."""
_CHANNEL = AXES[-2:]


class Grid(Component):
    """The axes of a study. Each is a list of values, and a cell takes one value from every axis.

    An axis may be any setting of `FederationConfig` by its dotted path, such as `partition.alpha`
    or `training.batch_size`, or a setting of the attack, such as `attack.method`. A value that is a
    table may hold a `label` to show. An axis under a name of your own sets several settings at
    once: each of its values is a table of a `label` and those settings, which override the
    federation's. A study has at most 1,000 runs.

    Args:
        dataset: Values of the setting `dataset`.
        model: Values of the setting `model`.
        algorithm: Values of the setting `strategy`.
        optimizer: Values of `training.optimizer`, each a name or a table with a `name`.
        compressor: Values of `compressor`. A table may also hold `error_feedback = true`.
        defence: Each is "none", a defence, `dp-sgd`, a list of those, or a table with a `label` and
            such a list as `stages`.
        seed: Every cell is run once with each, and its figures are means over them.
        cross: If false, each `compressor` runs undefended and each `defence` runs dense.
    """

    model_config = ConfigDict(extra="allow")

    dataset: tuple[Any, ...] = ()
    model: tuple[Any, ...] = ()
    algorithm: tuple[Any, ...] = ()
    optimizer: tuple[Any, ...] = ()
    compressor: tuple[Any, ...] = ()
    defence: tuple[Any, ...] = ()
    seed: tuple[NonNegativeInt, ...] = ()
    cross: bool = True

    def __init__(self, /, **axes: Any) -> None:
        super().__init__(**dict(pair for item in axes.items() for pair in _dotted(*item)))

    @classmethod
    def _read_one(cls, key: str, value: Any) -> Any:
        if key == "cross":
            return value
        values = tuple(value) if isinstance(value, list | tuple | range) else (value,)
        if key == "seed" and isinstance(value, bool):
            raise SettingError(key, f"{value} is not a valid value.")
        if not values and key not in cls.model_fields:
            raise SettingError(key, "an axis needs at least one value.")
        return values

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        sizes = {axis: len(values) for axis, values in self.axes().items()}
        channels = [sizes.pop(axis, 1) for axis in _CHANNEL]
        runs = math.prod(sizes.values()) * (math.prod(channels) if self.cross else sum(channels))
        if (runs := runs * (len(self.seed) or 1)) > MAX_RUNS:
            raise SettingError("", f"it has {runs:,} runs, and the limit is {MAX_RUNS:,}.")
        if len(set(self.seed)) < len(self.seed):
            raise SettingError("seed", "a seed is given twice, which would narrow the intervals.")
        return self

    def axes(self) -> dict[str, tuple[Any, ...]]:
        """Those that were given, but for the seed, with the slowest to change first."""
        given = dict(self)
        order = (*AXES[:-2], *(self.model_extra or ()), *_CHANNEL)
        return {axis: given[axis] for axis in order if given[axis]}

    def combinations(self) -> Iterator[dict[str, Any]]:
        """Each cell's value on each axis."""
        axes = self.axes()
        apart: list[dict[str, Any]] = [{}]
        if not self.cross and self.compressor and self.defence:
            apart = [{"compressor": entry, "defence": "none"} for entry in axes.pop("compressor")]
            defences = (entry for entry in axes.pop("defence") if str(entry).lower() != "none")
            apart += [{"compressor": "dense", "defence": entry} for entry in defences]
        for *values, channel in itertools.product(*axes.values(), apart):
            yield dict(zip(axes, values, strict=True)) | channel


def _dotted(key: str, value: Any) -> list[tuple[str, Any]]:
    """TOML reads `partition.alpha = [0.1, 1]` as a table, which must not pass for one value."""
    if isinstance(value, Mapping) and value and not value.keys() & {"name", "label", "stages"}:
        inner = [pair for name, own in value.items() for pair in _dotted(f"{key}.{name}", own)]
        if all(isinstance(own, list | tuple | range) for _, own in inner):
            return inner
    return [(key, value)]


class StudyConfig(Component):
    """A grid of federations, and the attacks that each of their captured messages meets.

    **Controls.** A cell's control has all of its settings, and its attack, but no compressor, no
    defence and no `dp-sgd`. It is added if the grid lacks it. A control keeps central `privacy`,
    which does not hold against the server, and keeps the threat model under `capture`.

    **Verdicts.** A cell leaks if any kind of its messages does. It resists if every kind does that
    leaks in its control. A row's figures are those of the attack that you chose, on the kind on
    which the control is broken most often (of several, the smallest), or
    for membership on the messages that really arrived, if those
    leak. A server that chooses the weights has verdicts of its own.

    Args:
        title: Of the report.
        plugins: Python files that register components of your own.
        federation: Settings of `FederationConfig` that all cells share. Three defaults differ:
            `personalisation` is on, `threads` is 1, and two clients' messages are captured in the
            first and the last round.
        grid: What varies. See `Grid`.
        attack: `method`, `seconds`, `clock`, `seed` and `lpips`, as `audit` takes them. Each of up
            to three attacks on each message has 10 seconds by default, and "none" gives it a fixed
            amount of work. A method that you name is first started on one message of each control,
            and refused if it does not apply.
        audit: If false, the cells are only trained. Nothing is attacked, no control is added, and
            no message is captured unless you ask for it.
    """

    title: str = "Study"
    plugins: tuple[Path, ...] = ()
    federation: dict[str, Any] = Field(default_factory=dict)
    grid: Grid = Field(default_factory=Grid)
    attack: dict[str, Any] = Field(default_factory=dict)
    audit: bool = Field(True, exclude_if=bool)

    @field_validator("plugins", mode="before")
    @classmethod
    def _one_or_more(cls, files: Any) -> Any:
        return (files,) if isinstance(files, str | Path) else files
