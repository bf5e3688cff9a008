"""Find the text files in a folder."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...core.errors import InputError
from ..images.datasets.files import entries, is_image

PLAIN_SUFFIXES = (".txt", ".text", ".md")


def is_plain_text(path: Path) -> bool:
    return path.suffix.lower() in PLAIN_SUFFIXES


def files_below(folder: Path) -> Iterator[Path]:
    """In a fixed order, without hidden ones."""
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif path.is_symlink() and any(map(path.samefile, path.parents)):
            raise InputError(f"{path} is a link to a folder that holds it. Remove the link.")
        else:
            yield from files_below(path)


def holds_only_texts(folder: Path) -> bool:
    """Whether it has text files and no image, beside which a text would be a README."""
    has_texts = False
    with suppress(InputError):
        for path in files_below(folder):
            if is_image(path):
                return False
            has_texts |= is_plain_text(path)
    return has_texts
