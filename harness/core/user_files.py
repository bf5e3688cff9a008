"""Read a text file that a person saved, and name a file in the errors about it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from charset_normalizer import from_bytes

from .errors import InputError

MAX_FILE_BYTES = 2**29
# Given every encoding, the library takes short files in UTF-8 for Korean or Chinese.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Put the file's name before any `InputError` that is raised meanwhile."""
    try:
        yield
    except InputError as error:
        if str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}") from None


def read_text(path: Path) -> str:
    """The text, with plain line endings."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is over {MAX_FILE_BYTES // 2**20} MiB, the most for a text file."
            )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    # Tables are no prose, so the library is told not to judge how much they look like it.
    match = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in str(match):
        raise InputError(f"{path} is not text. Save it as plain text, in UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
