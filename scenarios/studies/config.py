"""The settings of a study."""

import itertools
import math
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from harness.core.registry import Component, SettingError

MAX_RUNS = 1000
AXES = ("dataset", "model", "algorithm", "optimizer", "compressor", "defence")


class Grid(Component):
    """The values to combine. Each is a name, or a table with a name, settings and a `label`.

    An axis that is left out takes the federation's setting. With `cross` off, each compressor runs
    undefended and each defence dense.
    """

    dataset: tuple[Any, ...] = ()
    model: tuple[Any, ...] = ()
    algorithm: tuple[Any, ...] = ()
    optimizer: tuple[Any, ...] = ()
    compressor: tuple[Any, ...] = ()
    defence: tuple[Any, ...] = ()
    seed: tuple[NonNegativeInt, ...] = ()
    cross: bool = True

    @field_validator(*AXES, "seed", mode="before")
    @classmethod
    def _one_or_more(cls, values: Any) -> Any:
        return values if isinstance(values, list | tuple | range) else (values,)

    @model_validator(mode="after")
    def _bounded(self) -> Self:
        sizes = [len(getattr(self, axis)) or 1 for axis in (*AXES[:4], "seed")]
        channels = len(self.compressor) or 1, len(self.defence) or 1
        runs = math.prod(sizes) * (math.prod(channels) if self.cross else sum(channels))
        if runs > MAX_RUNS:
            raise SettingError("", f"it has {runs:,} runs, and the limit is {MAX_RUNS:,}.")
        if len(set(self.seed)) < len(self.seed):
            raise SettingError("seed", "a seed is given twice, which would narrow the intervals.")
        return self

    def channels(self) -> list[tuple[Any, Any]]:
        """Pairs of a compressor and a defence, with None for an axis that is left out."""
        if self.cross or not (self.compressor and self.defence):
            return list(itertools.product(self.compressor or [None], self.defence or [None]))
        defences = [entry for entry in self.defence if str(entry).lower() != "none"]
        return [(entry, "none") for entry in self.compressor] + [("dense", d) for d in defences]


class StudyConfig(Component):
    """A grid of federations, and the attack that each of their captured messages meets.

    Args:
        title: Of the report.
        plugins: Python files that register components of your own.
        federation: Settings of `FederationConfig` that all cells share.
        grid: What varies.
        attack: `method`, `seconds` (10 by default, for each message) and `seed`.
    """

    title: str = "Study"
    plugins: tuple[Path, ...] = ()
    federation: dict[str, Any] = Field(default_factory=dict)
    grid: Grid = Field(default_factory=Grid)
    attack: dict[str, Any] = Field(default_factory=dict)

    @field_validator("plugins", mode="before")
    @classmethod
    def _one_or_more(cls, files: Any) -> Any:
        return (files,) if isinstance(files, str | Path) else files
