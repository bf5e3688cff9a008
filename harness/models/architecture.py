"""Models by name and settings, so that a stored run can rebuild one without running stored code."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, PositiveInt, field_validator
from torch import nn

from meta import Params

from ..channel.defences import DEFENCES, Defence
from ..core.memory import check_memory
from ..core.randomness import borrowed_torch_generator, derive_seed
from ..core.registry import Component, Registry
from ..core.sharing import is_shared, same_memory
from ..modalities.inputs import INPUTS, Inputs
from ..pretrained.calling import transformer_in
from ..tasks.task import Task
from .defended import defended_model
from .sizes import build_within_memory, size_settings
from .state import same_values

# A small convolutional network makes some 64 activations of each, in float32.
_BYTES_PER_INPUT_NUMBER = 64 * 4
# Our own models can be sized on the meta device. A pretrained one loads real weights.
_BUILT_ON_ANY_DEVICE = ("harness.models.", "harness.modalities.")


class Architecture(Component):
    """The base class of models that have a name and settings.

    A subclass writes `build`, and is registered in `MODELS`. A stored run or Observation can then
    rebuild the model from its name. For a single experiment you need no class, since
    `model="file.py:factory"` is enough.

    Each layer is held against the memory limit before its weights are allocated, and so is one
    example's input. So is the whole of a built-in model that is not pretrained.
    """

    runs_user_code: ClassVar[bool] = False
    """If so, opening a stored file never builds it: the caller passes the model."""
    is_pretrained: ClassVar[bool] = False

    @abstractmethod
    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        """A new model for `inputs`, such as an `ImageInput`, with `classes` outputs."""

    @classmethod
    def recognise(cls, value: Any) -> "Architecture | None":
        """This architecture, if `value` is a shorthand for it other than its registered name."""
        return None

    def source_files(self) -> list[Path]:
        """The user's code that defines the model, for a run to hash."""
        return []

    def for_task(self, task: Task) -> Self:
        """With whatever follows from the task filled in, such as the kind of head."""
        return self

    def tokenizer(self) -> tuple[str, str | None] | None:
        """The source and the revision of the tokenizer that comes with the model, if one does."""
        return None

    def exported(self, model: nn.Module, is_defended: bool) -> dict[str, bytes]:
        """Files for other libraries, by their paths in a run, from the trained `model`.

        `is_defended` says that a defence has changed what `build` returned.
        """
        return {}

    # The rest is for a model that starts from a base: weights that lie outside the run.

    def pinned(self, stored: Mapping[str, Any] | None = None) -> Self:
        """With the version of its base filled in: that of the `stored` settings, or today's."""
        return self

    def base(self) -> dict[str, Any] | None:
        """The name of its pinned base. Files then leave out what `build` returns as shared."""
        return None

    def with_base(self, source: str | PathLike[str]) -> Self:
        """With the same base, which is now at `source`."""
        return self

    def structure(self) -> dict[str, Any] | None:
        """What `build` reads from the base besides weights, as JSON."""
        return None

    def with_structure(self, structure: dict[str, Any]) -> Self:
        """One that needs no base, and builds a model whose weights must all be loaded."""
        return self


def _recognise(value: Any) -> Architecture | None:
    # torchvision comes last: it is slow to import, and refuses every name that it lacks.
    names = sorted(MODELS, key=lambda name: name == "torchvision")
    return next(filter(None, (MODELS[name].recognise(value) for name in names)), None)


MODELS: Registry[Architecture] = Registry(
    "model", Architecture, _recognise, built_in="harness.modalities.built_in_models"
)
"""The models, by the names that the setting `model` takes."""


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
        is_ours = type(self.architecture).__module__.startswith(_BUILT_ON_ANY_DEVICE)
        rehearse = is_ours and not self.architecture.runs_user_code
        return build_within_memory(seeded, remedy, rehearse=rehearse)

    def base_weights(self) -> Params:
        """The frozen weights that `build` takes from a named base."""
        if self.architecture.base() is None:
            return {}
        weights = self.build().named_parameters(remove_duplicate=False)
        return {name: w.detach() for name, w in weights if is_shared(w) and not w.requires_grad}

    def without_base(self, state: Params) -> Params:
        """What a file must hold of a state dict, if it names the base."""
        base = self.base_weights()

        def is_in_base(name: str) -> bool:
            own, tensor = base.get(name), state[name]
            if own is None or own.dtype != tensor.dtype:
                return False
            return same_memory(own, tensor) or same_values(own, tensor.cpu())

        return {name: tensor for name, tensor in state.items() if not is_in_base(name)}


def has_base(model: nn.Module, blueprint: Blueprint | None) -> bool:
    """Whether its frozen weights are a pretrained model's, which its copies should share."""
    is_pretrained = blueprint is not None and blueprint.architecture.is_pretrained
    return is_pretrained or transformer_in(model) is not None
