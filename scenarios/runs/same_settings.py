"""Compare stored settings with today's. One that was added since counts as at its default."""

from collections.abc import Collection, Iterator
from typing import Any

from harness.core.registry import Component

Settings = dict[str, Any]


def as_json(settings: Component | Settings) -> Settings:
    return settings.model_dump(mode="json") if isinstance(settings, Component) else settings


def differences(
    stored: Settings, settings: Component | Settings, ignored: Collection[str] = ()
) -> Iterator[tuple[str, Any, Any]]:
    """Each top-level key that differs, with its stored value and its value now."""
    given = as_json(settings)
    filled = _filled(stored, given, settings)
    for key in filled | given:
        if key not in ignored and filled.get(key) != given.get(key):
            yield key, filled.get(key), given.get(key)


def _filled(stored: Any, given: Any, value: Any) -> Any:
    """`stored`, with the settings that it lacks and `value` has at their defaults.

    `given` is `value` as JSON. Nothing is built from `stored`, since that could run its plug-ins.
    """
    if isinstance(stored, list) and isinstance(given, list) and isinstance(value, list | tuple):
        return [*map(_filled, stored, given, value), *stored[len(given) :]]
    if not (isinstance(stored, dict) and isinstance(value, Component)):
        return stored
    if not isinstance(given, dict) or stored.get("name") != given.get("name"):
        return stored
    filled = dict(stored)
    for key, field in type(value).model_fields.items():
        own = getattr(value, key)
        if key in stored:
            filled[key] = _filled(stored[key], given.get(key), own)
        elif key in given and (
            key not in value.model_fields_set or own == field.get_default(call_default_factory=True)
        ):
            filled[key] = given[key]
    return filled
