"""Omniglot: 1,623 handwritten characters from 50 alphabets, each drawn by 20 people."""

from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

import torch
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from ....core.errors import InputError
from ....core.memory import check_memory
from ....data.dataset import DATASETS, Dataset
from ....data.downloads import download_or_explain
from ..data import ImageData
from .files import open_image, to_tensor
from .folders import class_files, subfolders

CREDIT = "Omniglot: B. Lake, R. Salakhutdinov and J. Tenenbaum, 2015 (MIT licence)."
_SOURCE = "https://github.com/brendenlake/omniglot/tree/master/python"
_PARTS = ("images_background", "images_evaluation")
_DRAWINGS = 1623 * 20


@DATASETS.register("omniglot")
class Omniglot(Dataset):
    """32,460 grey drawings of 1,623 handwritten characters.

    Every character is a class, and every fifth drawing of it a test example. It is downloaded if
    missing. Without a network, put `images_background/` and `images_evaluation/` in `omniglot-py/`
    in the data folder.

    Args:
        size: The side that drawings are scaled to, in pixels.
    """

    size: PositiveInt = 28

    def load(self, root: Path) -> ImageData:
        characters = read_characters(root, self.size)
        counts = torch.tensor([len(drawings) for drawings in characters.values()])
        labels = torch.arange(len(counts)).repeat_interleave(counts)
        images = torch.cat(list(characters.values()))
        return ImageData.split(images, labels, list(characters), CREDIT)


def read_characters(root: Path, size: int) -> dict[str, Tensor]:
    """The drawings of each "alphabet/character", as bytes with white ink on black.

    They are read from `root/omniglot-py`, where torchvision downloads them if they are missing.
    """
    # The drawings are copied as they are joined, and again as they are split.
    needed = 3 * _DRAWINGS * size**2
    check_memory(needed, f"dataset.size: drawings {size:,} pixels wide", "Lower it.")
    folders = [root / "omniglot-py" / part for part in _PARTS]
    for folder in folders:
        if not folder.is_dir():
            _download(folder)
    return {
        f"{alphabet.name}/{character}": torch.stack([_drawing(file, size) for file in files])
        for folder in folders
        for alphabet in _alphabets(folder)
        for character, files in class_files(alphabet).items()
    }


def _alphabets(folder: Path) -> list[Path]:
    alphabets = subfolders(folder)
    if not alphabets:
        raise InputError(f"{folder} holds no alphabets. Delete it to download it again.")
    return alphabets


def _drawing(file: Path, size: int) -> Tensor:
    image = open_image(file).convert("L").resize((size, size), Image.Resampling.BILINEAR)
    return 255 - to_tensor(image)


def _download(folder: Path) -> None:
    """Unpack the folder's archive, which is fetched unless it is already in place."""
    # Not through torchvision's Omniglot class, which never unpacks an archive that it finds.
    from torchvision import datasets

    archive, home = f"{folder.name}.zip", folder.parent
    url = f"{datasets.Omniglot.download_url_prefix}/{archive}"
    checksum = datasets.Omniglot.zips_md5[folder.name]
    download_or_explain(
        "Omniglot",
        lambda: datasets.utils.download_url(url, home, archive, checksum),
        [f"{part}.zip" for part in _PARTS],
        _SOURCE,
        home,
    )
    # Moved into place only when whole, so that an interruption leaves no smaller dataset.
    with TemporaryDirectory(dir=home) as scratch, ZipFile(home / archive) as content:
        content.extractall(scratch)
        Path(scratch, folder.name).rename(folder)
