"""Few-shot tasks from Omniglot's characters."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from harness.modalities.images.datasets.omniglot import CREDIT, read_characters

from ..tasks import TASK_SOURCES, Tasks, TaskShape, TaskSource
from .episodes import ImageEpisodes, split_classes


@TASK_SOURCES.register("omniglot")
class OmniglotTasks(TaskSource):
    """Characters of all alphabets, split at random. Those not set aside are for training.

    Args:
        size: The side of an image.
        validation_classes: How many characters are set aside for validation.
        test_classes: And for testing.
        split_seed: Chooses them. The run's seed does not, so that runs can be compared.
        turn: Rotations and mirror images of training characters are further training classes.
        shift: Training images move by up to this many pixels.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "model": "conv4",
        "algorithm": "anil",
        "ways": 5,
        "shots": 1,
        "queries": 2,
        "test_queries": 5,
        "inner_lr": 0.1,
        "batch_norm": "inductive",
        "iterations": 5000,
        "meta_batch": 6,
        "outer_lr": 0.002,
        "curve_steps": 3,
    }

    size: PositiveInt = 28
    validation_classes: PositiveInt = 100
    test_classes: PositiveInt = 423
    split_seed: NonNegativeInt = 0
    turn: bool = True
    shift: NonNegativeInt = 1

    def load(self, root: Path, shape: TaskShape) -> Tasks:
        characters = read_characters(root, self.size)
        classes = split_classes(
            characters, self.validation_classes, self.test_classes, self.split_seed
        )
        return ImageEpisodes(classes, shape, turn=self.turn, shift=self.shift, credit=CREDIT)
