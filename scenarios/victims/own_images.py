"""The user's own images, as victims and as the public images beside them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from harness.core.errors import InputError, suggest
from harness.data.dataset import SPLIT_NAMES
from harness.data.paths import check_spelling
from harness.modalities.images.data import MAX_POOL_IMAGES
from harness.modalities.images.datasets.files import image_files, is_image, plain_text, read_images
from harness.modalities.images.datasets.folders import class_files, subfolders


@dataclass(frozen=True, eq=False)
class OwnImages:
    """Bytes from a folder.

    Attributes:
        victims: The images that clients hold.
        labels: Their labels, unless the images are loose.
        others: Some of the rest, which stand for public images.
        class_names: By label.
    """

    victims: Tensor
    labels: Tensor | None
    others: Tensor
    class_names: list[str]


def read_own_images(
    path: Path,
    count: int,
    shape: tuple[int, int, int] | None,
    class_names: Sequence[str] | None,
    generator: torch.Generator,
    white: float | None = None,
) -> OwnImages:
    """`count` victims: drawn from class folders, or the first by name of loose images."""
    if shape is not None and shape[0] not in (1, 3):
        raise InputError(f"shape: image files have 1 or 3 channels, not {shape[0]}.")
    check_spelling(path)
    if not path.exists():
        raise InputError(f"images: {path} does not exist.")
    files = [path] if is_image(path) else image_files(path)
    if len(files) < count:
        raise InputError(f"images: the victims need {count}, and {path} holds {len(files)}.")
    names, labels = [plain_text(name) for name in class_names or ()], None
    if any(file.parent != path for file in files) and path.is_dir():
        classes = _classes(path)
        numbers, names = _numbered(list(classes), names)
        rows = [(file, numbers[name]) for name in classes for file in classes[name]]
        rows = [rows[at] for at in torch.randperm(len(rows), generator=generator)]
        files, labels = [file for file, _ in rows], torch.tensor([n for _, n in rows[:count]])
    # The victims decide the shape, and the others follow it.
    victims = read_images(files[:count], shape and shape[1:], shape and shape[0], white)
    channels, height, width = victims.shape[1:]
    rest = files[count:][: min(MAX_POOL_IMAGES, 2**26 // victims[0].numel())]
    others = read_images(rest, (height, width), channels, white) if rest else victims[:0]
    return OwnImages(victims, labels, others, names)


def _classes(folder: Path) -> dict[str, list[Path]]:
    splits = {word for words in SPLIT_NAMES.values() for word in words}
    children = subfolders(folder)
    if all(child.name.lower() in splits for child in children):
        raise InputError(f"images: {folder} holds splits. Choose one, such as {children[0]}.")
    return class_files(folder)


def _numbered(folders: list[str], names: list[str]) -> tuple[dict[str, int], list[str]]:
    """Each folder's label: its place in `names`, else its own number, else its place by name."""
    if not names and all(name.isdecimal() for name in folders):
        return {name: int(name) for name in folders}, []
    names = names or folders
    if name := next((name for name in folders if name not in names), None):
        raise InputError(f"class_names: it lacks the folder {name!r}. {suggest(name, names)}")
    return {name: names.index(name) for name in folders}, names
