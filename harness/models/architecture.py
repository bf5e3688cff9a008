"""Models by name and settings, so that a stored run can rebuild one without running stored code."""

import math
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt, field_validator
from torch import nn

from ..channel.defences import DEFENCES, Defence
from ..core.memory import check_memory
from ..core.randomness import borrowed_torch_generator, derive_seed
from ..core.registry import Component, Registry
from ..modalities.inputs import INPUTS, Inputs
from .defended import defended_model
from .sizes import build_within_memory, size_settings

# A small convolutional network makes some 64 activations of each, in float32.
_BYTES_PER_INPUT_NUMBER = 64 * 4


class Architecture(Component):
    """Builds a model for given inputs, with `classes` outputs."""

    runs_user_code: ClassVar[bool] = False
    """If so, opening a stored file never builds it: the caller passes the model."""

    @abstractmethod
    def build(self, inputs: Inputs, classes: int) -> nn.Module: ...

    @classmethod
    def recognise(cls, value: Any) -> "Architecture | None":
        """This architecture, if `value` is a shorthand for it other than its registered name."""
        return None

    def source_files(self) -> list[Path]:
        """The user's code that defines the model, for a run to hash."""
        return []


def _recognise(value: Any) -> Architecture | None:
    # torchvision comes last: it is slow to import, and refuses every name that it lacks.
    names = sorted(MODELS, key=lambda name: name == "torchvision")
    return next(filter(None, (MODELS[name].recognise(value) for name in names)), None)


MODELS: Registry[Architecture] = Registry(
    "model", Architecture, _recognise, built_in="harness.modalities.built_in_models"
)


class Blueprint(Component):
    """All that it takes to build one model again, but for its weights."""

    architecture: Annotated[Architecture, MODELS.field()]
    inputs: Annotated[Inputs, INPUTS.field()]
    classes: PositiveInt
    defences: tuple[Annotated[Defence, DEFENCES.field()], ...] = Field(
        default=(), exclude_if=lambda defences: not defences
    )

    @field_validator("defences")
    @classmethod
    def _those_of_the_model(cls, defences: tuple[Defence, ...]) -> tuple[Defence, ...]:
        return tuple(defence for defence in defences if defence.overrides("defend_model"))

    def build(self, seed: int = 0) -> nn.Module:
        """The model. One that cannot fit in memory, or whose input cannot, is refused first."""

        def seeded() -> nn.Module:
            with borrowed_torch_generator(derive_seed(seed, "model")):
                model = self.inputs.callable(self.architecture.build(self.inputs, self.classes))
                return defended_model(model, self.defences, self.inputs)

        shape = "x".join(map(str, self.inputs.example_shape))
        check_memory(
            _BYTES_PER_INPUT_NUMBER * math.prod(self.inputs.example_shape),
            f"Running a model on one example of the shape {shape}",
            "Give a smaller shape.",
        )
        sizes = [*size_settings(self.architecture), f"the input's shape ({shape})"]
        sizes += ["the defences' sizes"] if self.defences else []
        remedy = f"Lower {', '.join(sizes)} or the number of classes ({self.classes})."
        is_ours = type(self.architecture).__module__.startswith(f"{__package__}.")
        rehearse = is_ours and not self.architecture.runs_user_code
        return build_within_memory(seeded, remedy, rehearse=rehearse)
