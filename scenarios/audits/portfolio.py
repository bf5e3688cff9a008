"""The attacks that must all fail before a defence is said to resist, and how they are named."""

from typing import Any

from attacks.attack import ATTACKS
from attacks.modality import Modality

from .settings import AuditSettings

Row = dict[str, Any]

SCALE_INVARIANT, LABELS_GRANTED = FURTHER_ROLES = "scale-invariant", "labels granted"
PORTFOLIO_SIZE = 1 + len(FURTHER_ROLES)
_AMOUNTS_OF_WORK = ("iterations", "work")


def settings_for(role: str, first: AuditSettings, modality: Modality) -> AuditSettings | None:
    """Those of a further attack, with the first one's budget. None if the modality has none."""
    if modality.never_resists:
        return None
    if role == LABELS_GRANTED:
        return first
    if modality.scale_invariant is None:
        return None
    given = first.method.model_dump(exclude_unset=True) if first.method else {}
    known = ATTACKS[modality.scale_invariant].model_fields
    work = {key: given[key] for key in _AMOUNTS_OF_WORK if key in given and key in known}
    return first.model_copy(update={"method": ATTACKS.build(modality.scale_invariant, **work)})


def role_of(result: Row) -> str | None:
    """None for the attack that the user chose, which is by default the strongest."""
    return result["settings"].get("role")


def attack_names(results: list[Row]) -> list[str]:
    """For each, its role and the settings that set it apart, such as "seed 1". Often nothing."""
    chosen = [result["settings"] for result in results if not role_of(result)]
    distinct = list({repr(settings): settings for settings in chosen}.values())
    return [", ".join(_differences(result["settings"], distinct)) for result in results]


def _differences(own: Row, all_settings: list[Row]) -> list[str]:
    role = own.get("role")
    parts = [role] if role else []
    for key, value in own.items():
        others = [settings.get(key) for settings in all_settings]
        is_shared = all(other == others[0] for other in others)
        if is_shared or value is None or value is False:
            continue
        if isinstance(value, dict):
            alike = [other for other in others if other and other["name"] == value["name"]]
            parts.append(value["name"])
            parts += [f"{k} {v}" for k, v in value.items() if any(o.get(k) != v for o in alike)]
        else:
            parts.append(key if value is True else f"{key} {value}")
    return parts
