"""The settings of single clients' updates, made with no federation around them."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from harness.channel.channel import Channel
from harness.core.errors import InputError
from harness.core.registry import SettingError
from harness.core.settings import laid_over
from harness.data.dataset import DATASETS, Dataset
from harness.federation.defaults import claimed, find_dataset
from harness.modalities.images.datasets.bit_depth import White
from harness.models.architecture import MODELS, Architecture
from harness.tasks.classification import Classification
from harness.tasks.task import TASKS, Task
from harness.training.local import LocalTraining

from .own_model import Labels, Mean, Shape, Std

_AS_FEDERATED = ("model", "task")
_OF_OWN_IMAGES = ("shape", "class_names", "labels", "white")


class VictimsConfig(Channel):
    """The settings of `metamonkey invert`, which simulates single clients and attacks them.

    They come from flags, from `--set KEY=VALUE` or from a TOML file. One that does not apply is
    refused.

    Args:
        dataset: The victims get its test images, breadth-first samples of its graph, or else its
            training rows. By default it is `photos`, unless there are `images`.
        images: A folder of class folders, from which the victims are drawn, or loose images, which
            are taken in the order of their names. The rest serve as public images. If there are
            none, the baseline is mid-grey.
        model: A built-in name, or `file.py:factory`. A factory that takes `classes` is given the
            checkpoint's number of classes.
        weights: A checkpoint of the model. Without one it is untrained.
        shape: What `images` are scaled and cropped to. By default it is their commonest size, in
            grey only if all are grey.
        mean: The model takes `(pixels - mean) / std`. By default these are the dataset's, and for
            `images` the model takes pixels in [0, 1].
        std: See `mean`.
        class_names: The model's classes in order. Without it, folders are numbered by name, or by
            their own numbers if they are called `0`, `7` and so on.
        labels: Those of loose images, in the order of their names. By default they are the model's
            predictions, and any task but classification needs them.
        victims: How many clients there are, each with one message.
        examples: How many examples each client holds.
        training: The clients' local training. By default it is one epoch of SGD at rate 0.1, in
            batches of 16.
        mode: Whether the clients' model is in "eval" or "train" mode.
        grants: What else the attacker is told: the "labels", or BatchNorm's "statistics".
        white: The value of a white pixel, in `images` of more than 8 bits.

    The other settings, such as `task`, `defences` and `compressor`, are those of a federation.

    With `--after`, the message is the difference of two checkpoints, and `labels` grants the
    labels. If their running statistics differ, the mode is "train" and the attacker gets those
    statistics.
    """

    dataset: Annotated[Dataset, DATASETS.field()] | None = None
    images: Path | None = None
    model: Annotated[Architecture, MODELS.field()] = Field(default="cnn", validate_default=True)
    weights: Path | None = None
    shape: Shape | None = None
    mean: Mean | None = None
    std: Std | None = None
    class_names: tuple[str, ...] | None = None
    labels: Labels | None = None
    victims: PositiveInt = 1
    examples: PositiveInt = 1
    training: LocalTraining = Field(default_factory=LocalTraining)
    mode: Literal["eval", "train"] = "eval"
    grants: tuple[Literal["labels", "statistics"], ...] = ()
    seed: NonNegativeInt = 0
    data: Path | None = None
    device: str = "cpu"
    task: Annotated[Task, TASKS.field()] = Field(default_factory=Classification)
    white: White = None

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or given.get("images"):
            return given
        dataset = claimed(given.get("dataset"))
        given = {**given, "dataset": laid_over("photos", {} if dataset is None else dataset)}
        with suppress(InputError):  # The field's own validator raises it again, under its key.
            given["dataset"] = find_dataset(given["dataset"], given.get("data"))
        if not isinstance(dataset := given["dataset"], Dataset):
            return given
        defaults = dataset.defaults_for(given)
        given["dataset"] = defaults.get("dataset", dataset)
        shared = {key: defaults[key] for key in _AS_FEDERATED if key in defaults}
        return laid_over({**shared, **dataset.victim_defaults}, given)

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.error_feedback:
            raise SettingError("error_feedback", "it has no effect on one message. Federate.")
        for key in ("dataset", "data") if self.images else _OF_OWN_IMAGES:
            if getattr(self, key) is not None:
                cause = "does not go with images" if self.images else "applies only to images"
                raise SettingError(key, f"this {cause}, the folder of your own.")
        if self.images is None and self.dataset is None:
            raise SettingError("dataset", "give a dataset, or images.")
        return self
