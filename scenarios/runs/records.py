"""One attack as its folder holds it: `result.json`, and the tensors that it found."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from attacks import Reconstruction
from harness.core.storage import (
    check_format,
    damaged,
    load_tensors,
    read_json,
    save_tensors,
    write_json,
)
from harness.modalities.inputs import INPUTS

Record = tuple[dict[str, Any], Reconstruction | None]
"""There is no reconstruction where none applies."""

RESULT, TENSORS, PICTURE = "result.json", "reconstruction.safetensors", "comparison.png"
WORDING = "comparison.json"

ATTACK_AGAIN = "Delete it, and run that attack again."
_NOT_TOLD = "The attacker is not told the labels."


class _Settings(BaseModel):
    seed: int


class _Result(BaseModel):
    """What every result holds. Its scores are its modality's to read."""

    model_config = ConfigDict(strict=True)

    observation: str
    folder: str
    settings: _Settings
    method: str | None
    seconds: float
    mismatch: float | None
    details: dict[str, Any]
    bytes: int
    threat_model: list[str]
    scores: dict[str, Any] | None


def read_result(folder: Path) -> dict[str, Any]:
    result = read_json(folder / RESULT, ["format_version", *_Result.model_fields], ATTACK_AGAIN)
    check_format(result, folder / RESULT)
    try:
        _Result.model_validate(result)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise damaged(folder / RESULT, f"{key!r} is missing or wrong", ATTACK_AGAIN) from None
    return result


def write_record(folder: Path, result: dict[str, Any], found: Reconstruction | None) -> None:
    # The result goes first and comes back last, so it never describes another's tensors.
    for name in (RESULT, TENSORS, PICTURE, WORDING):
        (folder / name).unlink(missing_ok=True)
    if found is not None:
        header = {"inputs": found.description and INPUTS.describe(found.description)}
        save_tensors(folder / TENSORS, "reconstruction", found.tensors(), header)
    write_json(folder / RESULT, result)


def read_record(folder: Path) -> Record:
    result = read_result(folder)
    if result.get("not_applicable"):
        return result, None
    found, header = load_tensors(folder / TENSORS, "reconstruction")
    # The first results recorded neither of these, and knew two modalities.
    result.setdefault("modality", "images" if found["inputs"].dim() == 4 else "graph")
    result.setdefault("labels_granted", _NOT_TOLD not in result["threat_model"])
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
