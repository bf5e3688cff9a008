"""One attack as its folder holds it: `result.json`, and the tensors that it found."""

from pathlib import Path
from typing import Any

from attacks import Reconstruction
from harness.core.storage import check_format, load_tensors, read_json, save_tensors, write_json
from harness.modalities.inputs import INPUTS

Record = tuple[dict[str, Any], Reconstruction | None]
"""There is no reconstruction where none applies."""

RESULT, TENSORS, PICTURE = "result.json", "reconstruction.safetensors", "comparison.png"


def write_record(folder: Path, result: dict[str, Any], found: Reconstruction | None) -> None:
    # The result goes first and comes back last, so it never describes another's tensors.
    for name in (RESULT, TENSORS, PICTURE):
        (folder / name).unlink(missing_ok=True)
    if found is not None:
        tensors = {"inputs": found.inputs, "labels": found.labels}
        if found.edge_index is not None:
            tensors["edge_index"] = found.edge_index
        header = {"inputs": found.description and INPUTS.describe(found.description)}
        save_tensors(folder / TENSORS, "reconstruction", tensors, header)
    write_json(folder / RESULT, result)


def read_record(folder: Path) -> Record:
    result = read_json(folder / RESULT)
    check_format(result, folder / RESULT)
    if result.get("not_applicable"):
        return result, None
    found, header = load_tensors(folder / TENSORS, "reconstruction")
    # Before modalities were recorded, there were these two.
    result.setdefault("modality", "images" if found["inputs"].dim() == 4 else "graph")
    described = header.get("inputs")
    return result, Reconstruction(
        found["inputs"],
        found["labels"],
        result["method"],
        result["mismatch"],
        found.get("edge_index"),
        result["details"],
        # A plug-in's is unknown where the plug-in is not loaded.
        INPUTS.resolve(described) if described and described["name"] in INPUTS else None,
    )
