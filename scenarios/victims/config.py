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
    """`victims` clients, each of which trains the model on `examples` examples.

    Args:
        dataset: It draws the victims. By default `photos`, unless there are `images`.
        images: A folder of class folders, a folder of loose images, or one image.
        weights: A checkpoint of the model. Without one it is untrained.
        shape: What `images` are scaled and cropped to. By default their commonest.
        mean: With `std`, the model's normalisation. By default the dataset's, or none for `images`.
        class_names: The model's classes in order, where the folders are not all of them.
        labels: Of loose images, in the order of their names. By default the model's predictions.
        white: The value of a white pixel, in `images` of more than 8 bits.

    The other settings are those of a federation.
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
