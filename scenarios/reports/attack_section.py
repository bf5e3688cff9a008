"""The part of a report that shows what each attack rebuilt."""

from pathlib import Path
from typing import Any

from torch import Tensor

from harness.core.storage import check_format, load_tensors, read_json

from ..runs.captures import load_truth
from ..runs.folder import RunFolder
from .figures import data_uri
from .images import image_png
from .tables import attack_table

_MOST_SHOWN = 64
_LONGEST_TARGET = 8


def attack_section(run: RunFolder) -> dict[str, Any] | None:
    attacks = [_attack(run, folder) for folder in run.attacks()]
    attacks.sort(key=lambda attack: (attack["observation"], attack["settings"].get("naive", False)))
    if not attacks:
        return None
    return {
        "table": attack_table(attacks),
        "attacks": attacks,
        "of_graphs": attacks[0]["graph"] is not None,
        "pool_size": max((attack["scores"] or {}).get("pool_size", 0) for attack in attacks),
        "credits": sorted({attack["credit"] for attack in attacks} - {""}),
    }


def _attack(run: RunFolder, folder: Path) -> dict[str, Any]:
    from .comparison import is_graph  # Slow to import, and a run without attacks does without it.

    result = read_json(folder / "result.json")
    check_format(result, folder / "result.json")
    found, _ = load_tensors(folder / "reconstruction.safetensors", "reconstruction")
    truth, about = load_truth(run, Path(result["observation"]).name) or (None, {})
    result |= {"credit": about.get("credit", ""), "graph": None, "pairs": [], "hidden": 0}
    if is_graph(found["inputs"]):
        picture = folder / "comparison.png"
        return result | {"graph": data_uri(picture.read_bytes()) if picture.exists() else ""}
    names = dict(enumerate(about.get("class_names", ())))

    def card(tensors: dict[str, Any], index: int) -> dict[str, str]:
        text = _label_text(tensors["labels"][index], names)
        return {"picture": data_uri(image_png(tensors["inputs"][index])), "label": text}

    rows = result["scores"]["images"] if result["scores"] else None
    pairs = [
        {
            "original": card(truth, index) if truth and rows else None,
            "rebuilt": card(found, rows[index]["match"] if rows else index),
            "scores": rows[index] if rows else None,
        }
        for index in range(min(len(found["inputs"]), _MOST_SHOWN))
    ]
    hidden = len(found["inputs"]) - len(pairs)
    return result | {"pairs": pairs, "hidden": hidden}


def _label_text(label: Tensor, names: dict[int, str]) -> str:
    """A class's name, or a target's numbers. Nothing for an unknown label or a long target."""
    if label.dim() == 0 and not label.is_floating_point():
        return names.get(int(label), str(int(label))) if label >= 0 else ""
    numbers = label.flatten().tolist()
    return ", ".join(f"{value:.4g}" for value in numbers) if len(numbers) <= _LONGEST_TARGET else ""
