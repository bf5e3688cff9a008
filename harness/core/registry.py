"""Named components whose typed fields are their configuration."""

import importlib
import warnings
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, Generic, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import core_schema

from .errors import InputError, suggest
from .settings import laid_over
from .settings import plain_name as plain_name


class Component(BaseModel):
    """Frozen, checked settings. An unknown or invalid one raises an `InputError` that names it."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True
    )

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise _explain(error) from None

    @model_validator(mode="before")
    @classmethod
    def _read_as_written(cls, settings: Any) -> Any:
        if not isinstance(settings, Mapping):
            return settings
        return {key: cls._read_one(key, value) for key, value in settings.items()}

    @classmethod
    def _read_one(cls, key: str, value: Any) -> Any:
        if key not in cls.model_fields:
            raise SettingError(str(key), f"no such setting. {cls._hint(str(key))}")
        annotation = cls.model_fields[key].annotation
        # pydantic would read True as the number 1.
        if isinstance(value, bool) and "bool" not in str(annotation):
            raise SettingError(key, f"{value} is not a valid value.")
        if isinstance(value, Mapping) and "name" not in value:
            return cls._of_default(key, value)
        if not isinstance(value, str):
            return value
        options = get_args(annotation)
        if value.lower() in (*options, *(inner for one in options for inner in get_args(one))):
            return value.lower()
        # TOML has no null.
        return None if value.lower() == "none" and NoneType in options else value

    @classmethod
    def _of_default(cls, key: str, table: Mapping[str, Any]) -> Any:
        """A table with no name holds settings of the component that is there by default."""
        field = cls.model_fields[key]
        registry = next((m.registry for m in field.metadata if isinstance(m, _MemberOf)), None)
        if registry is None or field.is_required():
            return table
        default = field.get_default(call_default_factory=True)
        if default is None:
            return table
        member = registry.resolve(default)
        given = {setting: getattr(member, setting) for setting in member.model_fields_set}
        return laid_over({"name": registry.name_of(member), **given}, table)

    @classmethod
    def _hint(cls, key: str) -> str:
        deeper = [path for path in cls._paths() if path.endswith(f".{key}")]
        return f"Did you mean {deeper[0]!r}?" if deeper else suggest(key, cls.model_fields)

    @classmethod
    def _paths(cls) -> Iterator[str]:
        for key, field in cls.model_fields.items():
            yield key
            if isinstance(field.annotation, type) and issubclass(field.annotation, Component):
                yield from (f"{key}.{path}" for path in field.annotation._paths())


class SettingError(InputError):
    """An `InputError` about one setting, whose dotted key grows as it passes up a config."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(key, cause)
        self.key, self.cause = key, cause

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}" if self.key else self.cause


def _explain(error: ValidationError) -> SettingError:
    first = error.errors()[0]
    path = [str(part) for part in first["loc"]]
    inner = first.get("ctx", {}).get("error")
    if isinstance(inner, SettingError):
        return SettingError(".".join(filter(None, [*path, inner.key])), inner.cause)
    if isinstance(inner, ValueError):
        cause = str(inner)
    elif first["type"] == "missing":
        cause = "this setting is required."
    else:
        cause = f"{first['msg'].replace('Input should', 'must')}, not {first['input']!r}."
    return SettingError(".".join(path), cause)


C = TypeVar("C", bound=Component)
Subclass = TypeVar("Subclass", bound=type)


_FIRST_NAMES = (
    "cast cifar10 cifar100 citeseer clip closed-form cnn convnet cora dense digits dlg "
    "fashion-mnist file folder gat generated-graph graph-csv graph-matching graph-npz "
    "graph-recovery idlg inverting-gradients lenet lenet-dlg lowrank matching mlp mnist noise npz "
    "object omniglot photos pubmed quantize randk resnet20 resnet32 resnet56 see-through sign sme "
    "spear topk torch torchvision"
)


def _is_built_in(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    return package in ("harness", "attacks", "scenarios") and ".plugins." not in cls.__module__


def _gives_way(name: str, cls: type) -> bool:
    """A program may have taken a name before it became built in, and must keep working."""
    return _is_built_in(cls) and name not in _FIRST_NAMES.split()


class Registry(Generic[C]):
    """The components of one kind, by names in any letter case, with or without - and _.

    `registry[name]` is a class, `registry.build(name, **settings)` is an instance, and iterating
    gives the names. Add your own class with the decorator `@registry.register(name)`. A name that
    is taken is refused, except that your class replaces, with a warning, a built-in one that the
    first release did not have. Register a class even if you only pass instances of it, or the
    Observations that mention it cannot be read back.

    Args:
        kind: What messages call a member, such as "compressor".
        base: The class that members extend.
        otherwise: Turns a value that is no registered name, such as a path or a foreign object,
            into a member, or returns None.
        includes: Other registries, whose members are members of this one too.
        built_in: A module that registers the built-in members. It is imported on first use, so that
            a seam does not import what extends it.
    """

    def __init__(
        self,
        kind: str,
        base: type[C],
        otherwise: Callable[[Any], C | None] | None = None,
        includes: Sequence["Registry[Any]"] = (),
        built_in: str = "",
    ) -> None:
        self.kind = kind
        self.base = base
        self._otherwise = otherwise
        self._built_in: list[str] = list(
            filter(None, [built_in, *(m for r in includes for m in r._built_in)])
        )
        self._registered: ChainMap[str, type[C]] = ChainMap(
            {}, *(r._registered for r in includes[::-1])
        )

    def register(self, name: str) -> Callable[[Subclass], Subclass]:
        """A class decorator that adds a component under `name`."""

        def add(cls: Any) -> Any:
            if not issubclass(cls, self.base):
                raise TypeError(f"A {self.kind} must extend {self.base.__name__}.")
            if "name" in cls.model_fields:
                raise TypeError(f"A {self.kind} cannot have a setting called 'name'.")
            # A user's class comes after the built-in ones, which are registered as they load.
            is_users = not cls.__module__.startswith("harness.") or ".plugins." in cls.__module__
            known = self._classes if is_users else self._registered
            taken = next((own for own in known if plain_name(own) == plain_name(name)), None)
            if taken and (_is_built_in(cls) or not _gives_way(taken, known[taken])):
                raise InputError(f"A {self.kind} named {name!r} is already registered.")
            if taken:
                message = f"Your {self.kind} {name!r} replaces the built-in one of that name."
                warnings.warn(message, stacklevel=2)
            self._registered[taken or name.lower()] = cls
            return cls

        return add

    @property
    def _classes(self) -> Mapping[str, type[C]]:
        for module in self._built_in:
            importlib.import_module(module)
        return self._registered

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def __contains__(self, name: str) -> bool:
        return name in self._classes or plain_name(name) in map(plain_name, self._classes)

    def __getitem__(self, name: str) -> type[C]:
        return self._classes[self.spelling(name)]

    def spelling(self, name: str) -> str:
        """`name` as it was registered."""
        if name not in self:
            raise InputError(f"There is no {self.kind} named {name!r}. {suggest(name, self)}")
        return next(own for own in self._classes if plain_name(own) == plain_name(name))

    def build(self, name: Any, /, **options: Any) -> C:
        """The component called `name`, with `options` as its settings."""
        if isinstance(name, str) and name in self:
            try:
                return self[name](**options)
            except SettingError as error:
                if error.key not in options or error.key in self[name].model_fields:
                    raise
                # A user who gave no name may have another in mind.
                whose = f"The {self.kind} here is {self.spelling(name)!r}."
                raise SettingError(error.key, f"{error.cause} {whose}") from None
        found = self._otherwise(name) if self._otherwise else None
        if found is not None:
            return type(found)(**(dict(found) | options)) if options else found
        if not isinstance(name, str):
            raise InputError(f"{name!r} is neither a {self.kind} nor the name of one.")
        return self[name](**options)

    def resolve(self, value: Any) -> C:
        """A component from itself, from its name, or from a table with a `name` and settings."""
        if isinstance(value, self.base):
            return value
        if not isinstance(value, Mapping):
            return self.build(value)
        if "name" not in value:
            raise SettingError("name", f"say which {self.kind}. Choices: {', '.join(self)}.")
        return self.build(value["name"], **{k: v for k, v in value.items() if k != "name"})

    def holds(self, component: C) -> bool:
        """Whether its class is registered, so that `resolve` can read it back."""
        return type(component) in self._classes.values()

    def name_of(self, component: C) -> str:
        names = (name for name, cls in self._classes.items() if cls is type(component))
        return next(names, type(component).__qualname__)

    def describe(self, component: C) -> dict[str, Any]:
        """The JSON table that `resolve` reads back. A Python object stands as its type's name."""
        settings = component.model_dump(mode="json", fallback=lambda v: f"<{type(v).__name__}>")
        return {"name": self.name_of(component), **settings}

    def field(self) -> "_MemberOf":
        """An `Annotated` marker for a setting that holds a member of this registry."""
        return _MemberOf(self)


@dataclass(frozen=True)
class _MemberOf:
    registry: Registry[Any]

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            self.registry.resolve,
            serialization=core_schema.plain_serializer_function_ser_schema(self.registry.describe),
        )
