"""Download a public dataset, or say how to put it in place by hand."""

from collections.abc import Callable, Sequence
from http.client import HTTPException
from pathlib import Path

from ..core.errors import InputError


def download_or_explain(
    title: str, download: Callable[[], object], files: Sequence[str], source: str, folder: Path
) -> None:
    """Run `download`. If it fails, say to put `files` from `source` into `folder`."""
    try:
        download()
    except (OSError, RuntimeError, EOFError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
        raise InputError(
            f"{title} is not in {folder}, and could not be downloaded ({cause}). Put "
            f"{', '.join(files)} from {source} into that folder, or name another data folder "
            "with --data or METAMONKEY_DATA."
        ) from None
