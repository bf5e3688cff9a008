"""Few-shot tasks from a folder of class folders."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from harness.core.errors import InputError
from harness.data.paths import DataPath, locate
from harness.modalities.images.datasets.bit_depth import White
from harness.modalities.images.datasets.files import read_images
from harness.modalities.images.datasets.folders import class_files, split_folders

from ..tasks import SPLITS, TASK_SOURCES, Split, Tasks, TaskShape, TaskSource
from .episodes import ImageEpisodes, check_enough, held_out_counts, split_classes

Files = dict[str, list[Path]]


@TASK_SOURCES.register("folder")
class FolderTasks(TaskSource):
    """Images in `path/CLASS/`, or in `path/SPLIT/CLASS/` with the splits train, val and test.

    Split folders that share no class are the split, and if they are two, some training classes
    are set aside for validation. Otherwise the images of each class are pooled, and the classes
    are split at random.

    Of two split folders, the one that is not `train` is for testing. With a random split, 5-way
    tasks need 15 classes. Each class needs `shots` images plus its queries.

    Args:
        path: The folder. A relative one is looked for here, then in the data folder.
        size: The side of the square that images are scaled and cropped to.
        validation_classes: How many are set aside. By default a fifth, and at least `ways`.
        test_classes: Likewise.
        split_seed: Chooses them. The run's seed does not, so that runs can be compared.
        turn: Rotations and mirror images of training classes are further training classes.
        shift: Training images move by up to this many pixels.
        white: The value of a white pixel, in files of more than 8 bits.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "conv4",
        "ways": 5,
        "shots": 1,
        "queries": 3,
        "test_queries": 3,
        "inner_lr": 0.1,
        "batch_norm": "inductive",
        "iterations": 1000,
        "meta_batch": 4,
        "outer_lr": 0.003,
        "curve_steps": 3,
    }

    path: DataPath
    size: PositiveInt = 32
    validation_classes: PositiveInt | None = None
    test_classes: PositiveInt | None = None
    split_seed: NonNegativeInt = 0
    turn: bool = False
    shift: NonNegativeInt = 0
    white: White = None

    def load(self, root: Path, shape: TaskShape) -> Tasks:
        files = self._split(locate(self.path, root), shape.ways or 0)
        check_enough(files, shape)
        groups = [group for classes in files.values() for group in classes.values()]
        # In one read, so that every class has the same number of channels.
        paths = [file for group in groups for file in group]
        images = read_images(paths, (self.size, self.size), white=self.white)
        parts = iter(images.split([len(group) for group in groups]))
        classes = {split: {name: next(parts) for name in files[split]} for split in files}
        return ImageEpisodes(classes, shape, turn=self.turn, shift=self.shift)

    def _split(self, folder: Path, ways: int) -> dict[Split, Files]:
        homes = split_folders(folder) or {"train": folder}
        parts = {split: class_files(homes[split]) for split in SPLITS if split in homes}
        if not all(a.keys().isdisjoint(b) for a, b in combinations(parts.values(), 2)):
            pooled: Files = {}
            for classes in parts.values():
                for name, files in classes.items():
                    pooled.setdefault(name, []).extend(files)
            parts = {"train": pooled}
        # Of two folders the second is for testing, whatever its name, as in a federation.
        if parts.keys() == {"train", "validation"}:
            parts["test"] = parts.pop("validation")

        fixed = [f"{split}_classes" for split in SPLITS[1:] if split in parts]
        for key in fixed + ["split_seed"] * (len(parts) == len(SPLITS)):
            if getattr(self, key):
                raise InputError(f"dataset.{key}: the folders in {folder} fix the split.")
        if len(parts) == len(SPLITS):
            return parts
        rest = parts.pop("train")
        test = 0 if parts else self.test_classes
        where = str(homes["train"] if parts else folder)
        counts = held_out_counts(where, len(rest), ways, self.validation_classes, test)
        return split_classes(rest, *counts, self.split_seed) | parts
