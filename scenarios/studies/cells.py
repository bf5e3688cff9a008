"""Expand a grid into cells, each with its undefended control."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.channel.compressor import COMPRESSORS
from harness.core.errors import InputError
from harness.core.registry import SettingError
from harness.core.settings import laid_over
from harness.federation.config import FederationConfig
from harness.training.rules import DPSGD

from ..audits.settings import AuditSettings
from .axes import Choice, Settings, as_tables, combined, is_dp_sgd, name_of, overlap
from .config import AXES, StudyConfig
from .labels import DESCRIBED, usual_labels, value_label

_SECONDS = 10
_ATTACK_KEYS = ("method", "seconds", "clock", "seed", "lpips")
_EMPTY_BY_DEFAULT = ("training", "capture", "personalisation", "attack")
_SET_BY_THE_STUDY = {
    "engine": "a study runs each cell embedded. Spread cells with --jobs or --ray-address.",
    "ray_address": "pass --ray-address instead.",
    "gpu_fraction": "on a Ray cluster, each of a study's runs takes a whole GPU.",
    "plugins": "put this at the top of the file.",
}


@dataclass(frozen=True, eq=False)
class Cell:
    """One row of the results: a federation's settings but for the seed, and an attack's.

    Attributes:
        labels: What each axis shows.
        settings: As they were written, so that a worker reads them with its own plug-ins.
        attack: Likewise. None if the study has no audit.
        implied: The labels that only spell out what another axis chose.
        control: The same without compression or defences. None for a control itself.
    """

    labels: dict[str, str]
    settings: Settings
    attack: Settings | None
    implied: frozenset[str]
    control: "Cell | None" = None

    @property
    def title(self) -> str:
        return ", ".join(self.labels.values())


def expand(study: StudyConfig) -> list[Cell]:
    """Each control, followed by the cells that it is the control of."""
    if "attack" in study.federation:
        raise SettingError("federation.attack", "put this in a table of its own, [attack].")
    base = as_tables(study.federation) | ({"attack": study.attack} if study.attack else {})
    groups: dict[Hashable, list[tuple[list[Choice], Settings, Cell]]] = {}
    for values in study.grid.combinations():
        choices = [Choice.of(axis, value) for axis, value in values.items()]
        written = combined(base, choices)
        cell = _cell(study, written, choices)
        if not study.grid.cross and _measures(cell) > 1:
            raise SettingError(
                "grid.cross",
                "[federation] or another axis sets a compressor or a defence, which these cells "
                "would share.",
            )
        setup = _setup(written) if study.audit else None
        groups.setdefault(setup, []).append((choices, written, cell))
    cells = []
    for group in groups.values():
        own = [cell for *_, cell in group]
        if study.audit:
            control = next((cell for cell in own if not _measures(cell)), None)
            control = control or _control(study, *group[0][:2])
            own = [control, *(replace(c, control=control) for c in own if c is not control)]
        cells += own
    for title, count in Counter(cell.title for cell in cells).items():
        if count > 1:
            raise SettingError("grid", f"two cells are both called {title!r}. Give one a label.")
    return cells


def _control(study: StudyConfig, choices: list[Choice], written: Settings) -> Cell:
    """For a cell whose grid holds none."""
    kept = []
    for choice in choices:
        left = replace(choice, settings=_stripped(choice.settings, written))
        if left.keys == choice.keys:
            kept.append(choice)
        elif choice.axis not in AXES:
            label = choice.label or value_label(choice.value)
            kept.append(replace(left, label=f"{label}, undefended" if left.keys else "none"))
    return _cell(study, _stripped(written), kept)


def _stripped(settings: Settings, whole: Settings | None = None) -> Settings:
    """Without compression and defences. `whole` names the rule, if `settings` are only a part."""
    kept = {
        k: v for k, v in settings.items() if k not in ("compressor", "error_feedback", "defences")
    }
    rule = (whole or settings).get("training", {}).get("rule")
    if is_dp_sgd(rule) or name_of(rule) == "plain":
        kept["training"] = {k: v for k, v in kept.get("training", {}).items() if k != "rule"}
    return kept


def _setup(written: Settings) -> Hashable:
    """Equal for the cells that share a control."""
    kept = _stripped(written).items()
    # Elsewhere an empty table turns something on, as `lora = {}` does.
    return _identity({k: v for k, v in kept if not (k in _EMPTY_BY_DEFAULT and v == {})})


def _identity(value: Any) -> Hashable:
    """Equal for settings that were written alike. A Python object is only like itself."""
    if isinstance(value, Mapping):
        return frozenset((key, _identity(own)) for key, own in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, str | int | float | Path | None) else ("object", id(value))


def _measures(cell: Cell) -> int:
    """How many of compression and defence it uses."""
    config = FederationConfig(**cell.settings)
    is_defended = bool(config.defences) or isinstance(config.training.rule, DPSGD)
    return is_defended + (COMPRESSORS.name_of(config.compressor) != "dense")


def _cell(study: StudyConfig, written: Settings, choices: list[Choice]) -> Cell:
    # One thread, so that the number of jobs does not change the weights.
    settings = laid_over({"threads": 1, "personalisation": {}}, written)
    with _blamed_on_the_file(choices):
        attack = _attack(settings.pop("attack", {}), study.audit)
        for key in settings.keys() & _SET_BY_THE_STUDY.keys():
            raise SettingError(key, _SET_BY_THE_STUDY[key])
        if study.grid.seed and "seed" in settings:
            raise SettingError("seed", "grid.seed sets this too. Keep one of them.")
        if study.audit:
            settings["capture"] = _capture(settings)
        config = FederationConfig(**settings)
        if study.audit and not config.capture.rounds:
            raise SettingError("capture.rounds", "an audit needs at least one.")
    labels = usual_labels(config)
    for choice in choices:
        if choice.label is not None or choice.axis not in AXES:
            labels[choice.axis] = choice.label or value_label(choice.value)
    keys = [key for choice in choices if choice.axis not in AXES for key in choice.keys]
    implied = {
        axis
        for axis, described in DESCRIBED.items()
        if axis not in study.grid.axes() and any(overlap(k, own) for k in keys for own in described)
    }
    return Cell(labels, settings, attack, frozenset(implied))


def _capture(settings: Settings) -> Settings:
    config = FederationConfig(**settings | {"capture": {}})
    capture = laid_over({"rounds": sorted({1, config.rounds})}, settings.get("capture", {}))
    if "clients" not in capture and not capture.get("sum"):
        capture.setdefault("count", min(2, config.clients_per_round or config.clients))
    return capture


def _attack(given: Any, is_audited: bool) -> Settings | None:
    if not isinstance(given, Mapping):
        raise SettingError("attack", "this must be a table of settings, such as method.")
    if not is_audited:
        for key in given:
            raise SettingError(f"attack.{key}", "nothing is attacked, since audit is false.")
        return None
    attack = laid_over({"seconds": _SECONDS}, given)
    for key in attack.keys() & (AuditSettings.model_fields.keys() - _ATTACK_KEYS):
        raise SettingError(f"attack.{key}", f"a study takes only {', '.join(_ATTACK_KEYS)}.")
    try:
        AuditSettings(**attack).check()
    except SettingError as error:
        raise SettingError(f"attack.{error.key}", error.cause) from None
    return attack


@contextmanager
def _blamed_on_the_file(choices: list[Choice]) -> Iterator[None]:
    """Reword a setting's key as the one that stands in the study's file."""
    try:
        yield
    except SettingError as error:
        narrowest_first = sorted(choices, key=lambda choice: -choice.axis.count("."))
        blamed = filter(None, (choice.blame(error.key) for choice in narrowest_first))
        shared = error.key if overlap(error.key, "attack") else f"federation.{error.key}"
        raise SettingError(next(blamed, shared.rstrip(".")), error.cause) from None
    except TypeError as error:
        raise InputError(f"federation: {error}") from None
