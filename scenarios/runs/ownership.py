"""Which files in a folder are a run's. No others are ever deleted."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from harness.core.errors import InputError
from harness.core.storage import PARTIAL_SUFFIX, read_json

FINAL_MODEL = (
    "model.safetensors",
    *("adapter/adapter_config.json", "adapter/adapter_model.safetensors"),
)
_OF_ANY_RUN = (
    # First, so that what a kill leaves here is never resumed.
    *("checkpoint/server.safetensors", "checkpoint/training.safetensors"),
    *("checkpoint/clients/[0-9]*-[0-9]*.safetensors", "rounds.jsonl", "partition.safetensors"),
    *("observations/*.safetensors", "truth/*.safetensors", "questions/*.safetensors"),
    "report.html",
    *("attacks/*/result.json", "attacks/*/reconstruction.safetensors", "attacks/*/comparison.png"),
    "attacks/*/comparison.json",
)
_OF_KIND = {
    "federation": (*FINAL_MODEL, "epsilon.json", "tensorboard/events.out.tfevents.*"),
    "maml": ("model.safetensors", "results.json"),
    "study": ("results.json",),
}
_FOLDERS = (
    "checkpoint/clients",
    "checkpoint",
    "observations",
    "truth",
    "questions",
    "attacks/*",
    "attacks",
    "tensorboard",
    "adapter",
)


def remove_run(path: Path, kinds: Collection[str]) -> None:
    """Delete what runs of these kinds write, but for `config.json`."""
    own = [name for kind in kinds for name in _OF_KIND.get(kind, ())]
    # The provenance goes last, since it shows that the rest is a run's.
    for pattern in (*own, *_OF_ANY_RUN, "provenance.json"):
        for file in list(path.glob(pattern)):
            file.unlink()
    for pattern in _FOLDERS:
        for folder in list(path.glob(pattern)):
            with suppress(OSError):  # It holds something else.
                folder.rmdir()


def remove_partial_files(path: Path) -> None:
    for leftover in list(path.rglob(f".*.[0-9]*{PARTIAL_SUFFIX}")):
        leftover.unlink()


def looks_like_a_run(path: Path) -> bool:
    """Whether a folder is a run's, even if its `config.json` is damaged or gone.

    Many programs write a `config.json`, and a `model.safetensors` beside it.
    """
    config = _keys(path / "config.json")
    if config and not config & {"format_version", "kind"}:
        return False
    return (
        _keys(path / "provenance.json") >= {"versions", "code_sha256"}
        or (path / "checkpoint" / "server.safetensors").exists()
        or (path / "checkpoint" / "training.safetensors").exists()
    )


def looks_like_a_study(path: Path) -> bool:
    return looks_like_a_run(path) and (path / "runs").is_dir()


def _keys(file: Path) -> set[str]:
    try:
        return set(read_json(file))
    except InputError:
        return set()
