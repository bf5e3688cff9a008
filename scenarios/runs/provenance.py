"""What a run was made with, beyond its settings."""

import hashlib
import platform
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = (
    *("metamonkey", "torch", "torchvision", "torch-geometric", "flwr", "ray", "numpy", "scipy"),
    *("scikit-image", "safetensors", "pillow", "pymetis", "opacus", "bitsandbytes", "transformers"),
    *("peft", "timm", "tokenizers"),
)


def code_hashes(files: Iterable[Path]) -> list[str]:
    return sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)


def provenance(device: torch.device, code: Iterable[Path] = (), **facts: Any) -> dict[str, Any]:
    """`code` is the user's own Python files, which are hashed."""
    facts["code_sha256"] = code_hashes(code)
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {"versions": versions, "device": str(device), "hardware": hardware, **facts}
