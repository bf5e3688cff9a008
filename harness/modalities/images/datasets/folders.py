"""A folder of class folders."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt

from ....core.errors import InputError, suggest
from ....data.dataset import DATASETS, SPLIT_NAMES, Dataset
from ....data.paths import DataPath, check_spelling, locate
from ..data import ImageData, fifth_of
from .bit_depth import White
from .files import entries, image_files, is_image, plain_text, read_images


@DATASETS.register("folder")
class ImageFolder(Dataset):
    """Images in `path/CLASS/`, or in `path/train/CLASS/` and `path/test/CLASS/`.

    Without `test/`, the folder `val/` is the test set, and without either, every fifth image of
    each class is. The files are read as follows:

    - Images of mixed sizes are scaled, and cropped about their centre.
    - They are read in colour, unless every one is grey.
    - CMYK, colour profiles, 16 bits, EXIF rotation and transparency are read as a viewer shows
      them, over white. A file may have up to 100 million pixels.
    - 16-bit files whose values all stay below 16,384, and floats outside [0, 1], are refused until
      you give `white`. Colour files must use all 16 bits.
    - Hidden files, `Thumbs.db` and other files that are no images are passed over.
    - Folders inside a class folder belong to that class. A folder called `train` that holds images
      directly is a class. Names that differ only in how accents are stored are one class.
    - An image beside the class folders, an empty class, an unreadable image and a class whose name
      is not UTF-8 are refused by name.

    Args:
        path: The folder. A relative one is looked for here, then in the data folder.
        size: The side of the square that images are scaled and cropped to. By default they take the
            commonest size.
        white: The value of a white pixel in files of more than 8 bits, such as 4095 for 12 bits.
        layout: Where clients' folders are, if there are any. The partition "folder" sets it.
    """

    breadth = 9

    path: DataPath
    size: PositiveInt | None = None
    white: White = None
    layout: Literal["client/class", "class/client"] | None = Field(
        default=None, exclude_if=lambda layout: layout is None
    )

    def with_client_folders(self, layout: str) -> "ImageFolder":
        if self.layout not in (None, layout):
            raise InputError(f"partition.layout is {layout!r}, and dataset.layout is not.")
        return self.model_copy(update={"layout": layout})

    @classmethod
    def recognise(cls, value: Any) -> "ImageFolder | None":
        # Any name may be a folder in the data folder, which only `load` is told.
        return cls(path=value) if isinstance(value, str | Path) and value else None

    def load(self, root: Path) -> ImageData:
        name = str(self.path)
        if name == self.path.name and not (self.path.exists() or (root / name).exists()):
            raise InputError(
                f"dataset: There is no dataset named {name!r}. {suggest(name, DATASETS)} "
                f"Nor is there such a folder here or in the data folder {root}."
            )
        folder = locate(self.path, root)
        splits = split_folders(folder)
        held_out = splits.get("test") or splits.get("validation")
        training = splits.get("train", folder)
        train, clients = self._files(training) if self.layout else (class_files(training), {})
        test = class_files(held_out) if held_out else {}
        if held_out and self.layout and not any(map(_holds_images, subfolders(held_out))):
            test, _ = self._files(held_out)
        if new := sorted(test.keys() - train.keys()):
            raise InputError(f"The class {new[0]!r} is in {held_out}, but has no training images.")

        names = list(train)
        numbers = {name: number for number, name in enumerate(names)}
        rows = [(f, numbers[n]) for part in (train, test) for n in part for f in part[n]]
        size = (self.size, self.size) if self.size else None
        images = read_images([file for file, _ in rows], size, white=self.white)
        labels = torch.tensor([label for _, label in rows])
        count = sum(map(len, train.values()))
        tested = torch.arange(len(rows)) >= count if test else fifth_of(labels)
        data = ImageData.of(
            (images[~tested], labels[~tested]), (images[tested], labels[tested]), names
        )
        folders = np.array([clients.get(file, "") for file, _ in rows])[~tested.numpy()]
        return replace(data, folders=folders if clients else None)

    def _files(self, folder: Path) -> tuple[dict[str, list[Path]], dict[Path, str]]:
        """The images of each class, and the client of each image, from two levels of folders."""
        classes: dict[str, list[Path]] = {}
        clients: dict[Path, str] = {}
        for outer, files in class_files(folder).items():
            for file in files:
                _, inner, *below = file.relative_to(folder).parts
                if not below:
                    raise InputError(
                        f"The image {file} must lie two folders deep, as {self.layout}/image."
                    )
                check_spelling(inner)
                pair = outer, plain_text(inner)
                clients[file], name = pair if self.layout == "client/class" else pair[::-1]
                classes.setdefault(name, []).append(file)
        return dict(sorted(classes.items())), clients


def _holds_images(folder: Path) -> bool:
    return any(map(is_image, entries(folder)))


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


def class_files(folder: Path) -> dict[str, list[Path]]:
    """The images of each class folder in `folder`."""
    paths = subfolders(folder)
    if not paths:
        raise InputError(f"{folder} holds no class folders. Put each class's images in its own.")
    _refuse_strays(folder)
    classes: dict[str, list[Path]] = {}
    for path in paths:
        check_spelling(path.name)
        name = plain_text(path.name)
        if name in classes:
            raise InputError(f"{folder} holds two folders that read as {name!r}. Merge them.")
        classes[name] = image_files(path)
        if not classes[name]:
            raise InputError(f"The class folder {path} holds no images.")
    return classes


def _refuse_strays(folder: Path) -> None:
    if path := next(filter(is_image, entries(folder)), None):
        raise InputError(f"The image {path} has no class. Move it into a class folder, or away.")


def split_folders(folder: Path) -> dict[str, Path]:
    """The folder of each split, or nothing where `folder` holds the classes themselves."""
    children = subfolders(folder)
    meanings = {word: split for split, words in SPLIT_NAMES.items() for word in words}
    named = [path for path in children if path.name.lower() in meanings]
    others = [path for path in children if path not in named]
    # A class may be called "train", but it holds images where a split holds only folders.
    nested = [path for path in named if subfolders(path)]
    if len(named) > 1 and not others and not nested:
        raise InputError(f"{named[0]} holds no class folders. Put each class's images in its own.")
    if all(others and _holds_images(path) for path in nested):
        return {}
    splits = {meanings[path.name.lower()]: path for path in named}
    for path in children:
        if path not in splits.values() and image_files(path):
            raise InputError(
                f"{path} has no place: beside {nested[0].name}, {folder} may hold images only in "
                "one folder each for train, val and test."
            )
    if "train" not in splits:
        raise InputError(f"{folder} has a folder {nested[0].name}, but none called train.")
    _refuse_strays(folder)
    return splits
