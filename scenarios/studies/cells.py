"""Expand a grid into cells, each with its undefended control."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness.channel.compressor import COMPRESSORS
from harness.channel.defences import DEFENCES
from harness.core.errors import InputError
from harness.core.registry import Component, Registry, SettingError
from harness.core.settings import laid_over, plain_name
from harness.data.dataset import DATASETS
from harness.federation.config import FederationConfig
from harness.federation.strategies import STRATEGIES
from harness.models.architecture import MODELS
from harness.models.custom import FileModel
from harness.training.optimizers import OptimizerConfig
from harness.training.rules import DPSGD, RULES

from .config import AXES, StudyConfig

Settings = dict[str, Any]

_KEYS = {"algorithm": "strategy", "defence": "defences"}
_SET_BY_THE_STUDY = {
    "engine": "a study runs each cell embedded. Spread cells with --jobs or --ray-address.",
    "ray_address": "pass --ray-address instead.",
    "gpu_fraction": "on a Ray cluster, each of a study's runs takes a whole GPU.",
    "plugins": "put this at the top of the file.",
}


@dataclass(frozen=True, eq=False)
class Cell:
    """One row of the results: a federation's settings but for the seed.

    Attributes:
        labels: What each axis shows.
        settings: As they were written, so that a worker reads them with its own plug-ins.
        control: The same without compression or defences. None for a control itself.
    """

    labels: dict[str, str]
    settings: Settings
    control: "Cell | None" = None

    @property
    def title(self) -> str:
        return ", ".join(self.labels.values())


def expand(study: StudyConfig) -> list[Cell]:
    """Each control, followed by the cells that it is the control of."""
    base = _base(study)
    entries = [getattr(study.grid, axis) or (None,) for axis in AXES[:4]]
    cells = []
    for setup in itertools.product(*entries):
        group = [_cell(base, (*setup, *pair)) for pair in study.grid.channels()]
        undefended = [cell for cell in group if not _measures(cell)]
        if not study.grid.cross and max(map(_measures, group)) > 1:
            raise SettingError(
                "grid.cross",
                "[federation] sets a compressor or a defence, which all cells would share.",
            )
        control = undefended[0] if undefended else _cell(_stripped(base), (*setup, None, None))
        cells.append(control)
        cells += [
            Cell(cell.labels, cell.settings, control) for cell in group if cell is not control
        ]
    titles = [cell.title for cell in cells]
    for title in {title for title in titles if titles.count(title) > 1}:
        raise SettingError("grid", f"two cells are both called {title!r}. Give one a label.")
    return cells


def _base(study: StudyConfig) -> Settings:
    base = dict(study.federation)
    for key in base.keys() & _SET_BY_THE_STUDY.keys():
        raise SettingError(f"federation.{key}", _SET_BY_THE_STUDY[key])
    for key in ("training", "capture"):
        if isinstance(base.get(key), Component):
            base[key] = {name: getattr(base[key], name) for name in base[key].model_fields_set}
        if not isinstance(base.get(key, {}), Mapping):
            raise SettingError(f"federation.{key}", "this must be a table of settings.")
    for axis in (*AXES, "seed"):
        table = base.get("training", {}) if axis == "optimizer" else base
        if getattr(study.grid, axis) and _KEYS.get(axis, axis) in table:
            raise SettingError(f"grid.{axis}", "[federation] sets this too. Keep one of them.")
    # One thread, so that the number of jobs does not change the weights.
    return laid_over({"threads": 1, "personalisation": {}}, base)


def _stripped(base: Settings) -> Settings:
    kept = {k: v for k, v in base.items() if k not in ("compressor", "error_feedback", "defences")}
    training = dict(kept.get("training", {}))
    if isinstance(RULES.resolve(training.get("rule", "plain")), DPSGD):
        del training["rule"]
    return kept | {"training": training}


def _measures(cell: Cell) -> int:
    """How many of compression and defence it uses."""
    config = FederationConfig(**cell.settings)
    is_defended = bool(config.defences) or isinstance(config.training.rule, DPSGD)
    return is_defended + (COMPRESSORS.name_of(config.compressor) != "dense")


def _cell(base: Settings, entries: tuple[Any, ...]) -> Cell:
    settings = base | {"training": dict(base.get("training", {}))}
    chosen = {}
    for axis, entry in zip(AXES, entries, strict=True):
        if isinstance(entry, Mapping):
            entry = dict(entry)
            if "label" in entry:
                chosen[axis] = str(entry.pop("label"))
        if entry is not None:
            _apply(settings, axis, entry)
    with _blamed_on_the_file(entries):
        config = FederationConfig(**settings | {"capture": {}})
        capture = laid_over({"rounds": sorted({1, config.rounds})}, settings.get("capture", {}))
        if "clients" not in capture and not capture.get("sum"):
            capture.setdefault("count", min(2, config.clients_per_round or config.clients))
        settings["capture"] = capture
        if not FederationConfig(**settings).capture.rounds:
            raise SettingError("capture.rounds", "a study needs at least one.")
    return Cell(_labels(config) | chosen, settings)


def _apply(settings: Settings, axis: str, entry: Any) -> None:
    if axis == "optimizer":
        table = {"name": entry} if isinstance(entry, str) else entry
        if isinstance(table, dict):
            if table.keys() >= {"name", "optimizer"}:
                raise SettingError("grid.optimizer", "give either name or optimizer.")
            table = {"optimizer" if key == "name" else key: value for key, value in table.items()}
        settings["training"]["optimizer"] = table
    elif axis == "defence":
        settings["defences"] = []
        for stage in _stages(entry):
            if _is_dp_sgd(stage):
                if "rule" in settings["training"]:
                    raise SettingError("grid.defence", "dp-sgd would replace training.rule.")
                settings["training"]["rule"] = stage
            elif _name(stage) != "none":
                settings["defences"].append(stage)
            elif isinstance(stage, Mapping) and len(stage) > 1:
                raise SettingError("grid.defence", '"none" takes no settings.')
    else:
        if axis == "compressor" and isinstance(entry, dict) and "error_feedback" in entry:
            settings["error_feedback"] = entry.pop("error_feedback")
        settings[_KEYS.get(axis, axis)] = entry


def _name(stage: Any) -> str:
    return plain_name(str(stage.get("name", "") if isinstance(stage, Mapping) else stage))


def _is_dp_sgd(stage: Any) -> bool:
    return isinstance(stage, DPSGD) or _name(stage) == "dpsgd"


def _stages(entry: Any) -> list[Any]:
    if isinstance(entry, Mapping) and entry.keys() - {"label"} == {"stages"}:
        entry = entry["stages"]
    return list(entry) if isinstance(entry, list | tuple) else [entry]


@contextmanager
def _blamed_on_the_file(entries: tuple[Any, ...]) -> Iterator[None]:
    """Reword a federation's key as the one that stands in the study's file."""
    try:
        yield
    except SettingError as error:
        *_, compressor, defence = entries
        if f"{error.key}.".startswith("training.rule.") and any(map(_is_dp_sgd, _stages(defence))):
            setting = error.key.removeprefix("training.rule")
            raise SettingError(f"grid.defence{setting}", error.cause) from None
        if (
            isinstance(compressor, Mapping)
            and error.key == "error_feedback"
            and error.key in compressor
        ):
            raise SettingError("grid.compressor.error_feedback", error.cause) from None
        for axis, entry in zip(AXES, entries, strict=True):
            key = "training.optimizer" if axis == "optimizer" else _KEYS.get(axis, axis)
            if entry is not None and f"{error.key}.".startswith(f"{key}."):
                raise SettingError(f"grid.{axis}{error.key[len(key) :]}", error.cause) from None
        raise SettingError(f"federation.{error.key}".rstrip("."), error.cause) from None
    except TypeError as error:
        raise InputError(f"federation: {error}") from None


def _labels(config: FederationConfig) -> dict[str, str]:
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
    given = [f"{k}={v}" for k, v in described.items() if k in component.model_fields_set]
    return " ".join([described["name"], *given])
