"""The part of a report that shows what each attack rebuilt."""

from pathlib import Path
from typing import Any

from harness.core.storage import read_json

from ..audits.portfolio import role_of
from ..runs.captures import load_truth
from ..runs.folder import RunFolder
from ..runs.records import ATTACK_AGAIN, PICTURE, RESULT, WORDING, read_record
from ..views.view import Comparison, view_named
from .attack_table import attack_table, audit_table
from .damage import drawing_on


def attack_section(run: RunFolder) -> dict[str, Any] | None:
    attacks = [shown_attack(run, folder) for folder in run.attacks()]
    attacks.sort(
        key=lambda attack: (
            attack["observation"],
            role_of(attack) or "",
            attack["settings"].get("naive", False),
        )
    )
    if not attacks:
        return None
    view = view_named(attacks[0]["modality"])
    return {
        "heading": view.heading,
        "explanation": view.explanation([attack["scores"] or {} for attack in attacks]),
        "table": attack_table(attacks),
        "attacks": attacks,
        "credits": sorted({attack["credit"] for attack in attacks} - {""}),
    }


def shown_attack(run: RunFolder, folder: Path) -> dict[str, Any]:
    """Its result, with the data's `credit`, and its `cards` or else its stored picture."""
    result, found = read_record(folder)
    truth, about = load_truth(run, Path(result["observation"]).name) or (None, {})
    cards: Any = None
    wording = read_json(folder / WORDING, [], ATTACK_AGAIN) if (folder / WORDING).exists() else None
    with drawing_on(folder / RESULT, ATTACK_AGAIN):
        view = view_named(result["modality"])
        if found is not None:
            names = about.get("class_names", ())
            cards = view.cards(Comparison(found, truth, result["scores"], names, wording))
        # Alone first, so that a fault is laid to this file.
        attack_table([result]), audit_table([result]), view.explanation([result["scores"] or {}])
    if cards is None and (folder / PICTURE).exists():
        cards = (folder / PICTURE).read_bytes()
    return result | {"credit": about.get("credit", ""), "cards": cards}
