"""The user's own models: from a Python file, or as objects."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import field_serializer, field_validator
from torch import nn
from torch.nn.parameter import is_lazy

from ..core.errors import InputError, suggest
from ..core.plugins import explain_failure, load_file, with_imported_siblings
from ..core.randomness import borrowed_global_generators
from ..modalities.inputs import Inputs
from .architecture import MODELS, Architecture
from .copying import copy_model


@MODELS.register("file")
class FileModel(Architecture):
    """What `factory`, a function or a class in the Python file `path`, returns.

    It may also be written `path:factory`. The factory gets those of these keywords that it names:

    - `classes` or `num_classes`: The number of outputs.
    - `shape`: An image's (channels, height, width).
    - `in_channels`: An image's channels, or a node's features.
    - `num_features`: A node's features, or a row's. For a row, `in_features` is the same.
    - `edge_dim`: An edge's features, for whole graphs.
    - `vocab_size`, `max_length`: The number of different tokens, and the most in a text.
    - `inputs`: The whole description, such as an `ImageInput`.

    The file runs once in a process, and may import the files beside it by their plain names. An
    installed package of the same name comes first. Its classes can be pickled to any process that
    sees the same path. Opening a stored file never runs your code, so pass the model again to
    attack it.

    The model returns one tensor of scores, in train mode too, unless your own `Task` takes its
    outputs apart. Lazy layers get their shapes from one pass over blank inputs, and are refused if
    that does not reach them. Layers may be under `weight_norm`, `spectral_norm`, `prune` or
    `parametrize`. If all weights are float64, float16 or bfloat16, images are cast to match. A
    bfloat16 model's updates travel as float32, and cannot be captured.

    Clients take turns on one copy of the model. Between them its buffers, frozen weights, modes and
    attributes are put back, lists and dicts included. State anywhere else passes from client to
    client: in a global, inside another object, or in a plain tensor attribute that is changed in
    place. Keep such state in a buffer.
    """

    runs_user_code: ClassVar[bool] = True

    path: Path
    factory: str

    @field_validator("path")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @classmethod
    def recognise(cls, value: Any) -> "FileModel | None":
        if not isinstance(value, str | Path):
            return None
        parts = re.fullmatch(r"(.+\.py)(?::([^:/\\]*))?", str(value), re.IGNORECASE)
        if parts and not parts[2]:
            raise InputError(f"Name the function or class that builds it: {parts[1]}:NAME.")
        return cls(path=parts[1], factory=parts[2]) if parts else None

    def source_files(self) -> list[Path]:
        return with_imported_siblings(self.path)

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        # The file runs only once, so its own draws must not move the first model's weights.
        with borrowed_global_generators(0):
            module = load_file(self.path)
        if not hasattr(module, self.factory):
            own = [
                name
                for name, value in vars(module).items()
                if getattr(value, "__module__", None) == module.__name__
            ]
            raise InputError(f"{self.path} has no {self.factory!r}. {suggest(self.factory, own)}")
        title = f"{self.path}:{self.factory}"
        return _fresh_model(getattr(module, self.factory), inputs, classes, title, self.path)


@MODELS.register("object")
class ObjectModel(Architecture):
    """An `nn.Module`, or a function that returns one, passed from Python. It is never changed.

    Pass it as `model=`. A module is copied with its weights. All that the model `file` says of
    factories and models holds here too. A run stores only the object's name, so pass it again to
    resume or to attack.
    """

    runs_user_code: ClassVar[bool] = True

    source: Any

    @field_validator("source")
    @classmethod
    def _callable(cls, source: Any) -> Any:
        if not callable(source):
            raise ValueError(f"{source!r} is no module or factory. Pass one from Python as model=.")
        return source

    @field_serializer("source", when_used="json")
    def _title(self, source: Any) -> str:
        return f"<{getattr(source, '__qualname__', type(source).__qualname__)}>"

    @classmethod
    def recognise(cls, value: Any) -> "ObjectModel | None":
        return cls(source=value) if callable(value) else None

    def source_files(self) -> list[Path]:
        source = self.source.func if isinstance(self.source, partial) else self.source
        parts = map(type, source.modules()) if isinstance(source, nn.Module) else [source]
        modules = {inspect.getmodule(part) for part in parts}
        own = [module for module in modules if module and not module.__name__.startswith("torch.")]
        files = [Path(getattr(module, "__file__", None) or "") for module in own]
        return sorted(file for file in files if file.is_file())

    def build(self, inputs: Inputs, classes: int) -> nn.Module:
        return _fresh_model(self.source, inputs, classes, self._title(self.source), None)


def _fresh_model(
    source: Any, inputs: Inputs, classes: int, title: str, file: Path | None
) -> nn.Module:
    if not callable(source):
        raise InputError(f"model: {title} is a {type(source).__name__}, not a function or a class.")
    model = source
    if not isinstance(source, nn.Module):
        keywords = _keywords(source, inputs, classes, title)
        try:
            model = source(**keywords)
        except Exception as error:
            raise InputError(f"model: {title} raised {explain_failure(error, file)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model: {title} returned {type(model).__name__}, not an nn.Module.")
    try:
        # A factory's result too, since it may hand out the same module every time.
        model = copy_model(model)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"model: {title} cannot be copied for each client: {error}") from error
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if len(dtypes) == 1 and torch.float32 not in dtypes:
        model.register_forward_pre_hook(partial(_cast_inputs, dtypes.pop()), prepend=True)
    return _materialised(model, inputs, title) if _lazy_names(model) else model


def _cast_inputs(dtype: torch.dtype, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Datasets give float32, whatever the model's weights are."""
    return tuple(x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs)


def _keywords(
    factory: Callable[..., Any], inputs: Inputs, classes: int, title: str
) -> dict[str, Any]:
    """Those of the offered keywords that `factory` names."""
    offered: dict[str, Any] = {"classes": classes, "num_classes": classes, "inputs": inputs}
    offered |= inputs.factory_keywords()
    bound = factory.keywords if isinstance(factory, partial) else {}
    keywords = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if name in bound or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name in offered:
            keywords[name] = offered[name]
        elif parameter.default is parameter.empty:
            raise InputError(
                f"model: {title} needs the argument {name!r}. Give it a default, or take only "
                f"these: {', '.join(offered)}."
            )
    return keywords


def _lazy_names(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, tensor in tensors if is_lazy(tensor)]


def _materialised(model: nn.Module, inputs: Inputs, title: str) -> nn.Module:
    """With its lazy layers sized by one pass over zeros."""
    modes = [(module, module.training) for module in model.modules()]
    placeholder = inputs.placeholder()
    try:
        with torch.no_grad():
            model.eval()(placeholder)
    except Exception as error:
        raise InputError(
            f"model: {title} fails on examples of the shape {inputs.example_shape}: {error}"
        ) from error
    for module, training in modes:
        module.training = training
    if lazy := _lazy_names(model):
        raise InputError(
            f"model: {lazy[0]!r} of {title} is lazy, and has no shape yet. Give its layer a size, "
            "or run the model once before handing it over."
        )
    return copy_model(model)  # A layer may have cached the placeholder's graph.
