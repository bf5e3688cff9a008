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
    """Handwritten characters of all alphabets, split at random by character.

    The characters that are not set aside are for training. An alphabet can have characters in all
    three splits, which is easier than holding out whole alphabets. Validation and test images are
    left as they were drawn.

    The files are `omniglot-py/images_background` and `omniglot-py/images_evaluation` in the data
    folder, as for a federation. A missing part is downloaded through torchvision. Without a
    network, put the two folders or their zip files there.

    The data is by Lake, Salakhutdinov and Tenenbaum, 2015, under the MIT licence.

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
