"""Gather settings from a TOML file, flags and `--set`. Each overrides those before it."""

import functools
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.settings import laid_over

from ..runs.toml import Settings, read_config


def gather(
    config: Path | None,
    flags: Mapping[str, Any],
    overrides: list[str] | None,
    base: Settings | None = None,
) -> Settings:
    """`flags` go by dotted key, and those that are None were not given."""
    pairs = [pair for override in overrides or () for pair in _dotted(_parsed(override))]
    # A component before its settings, in whatever order they were typed.
    pairs.sort(key=lambda pair: pair[0].removesuffix(".name").count("."))
    layers = (
        base or {},
        _nested(read_config(config)) if config else {},
        _nested({key: value for key, value in flags.items() if value is not None}),
        *(_nested({key: value}) for key, value in pairs),
    )
    return _stacked(layers)


def _stacked(layers: Iterable[Settings]) -> Settings:
    return functools.reduce(functools.partial(laid_over, keep_optimizer=True), layers, {})


def _nested(table: Settings) -> Settings:
    """With a table for each part of a dotted key."""
    layers = []
    for key, value in table.items():
        value = _nested(value) if isinstance(value, dict) else value
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(value)
    return _stacked(layers)


def _dotted(table: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _parsed(override: str) -> Settings:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set takes KEY=VALUE, not {override!r}.")
    key, text = key.strip().lower().replace("-", "_"), text.strip()
    try:
        return {key: tomllib.loads(f"value = {text}")["value"]}
    except tomllib.TOMLDecodeError:
        return {key: text}


def stored_settings(out: Path | None, kind: str, *, can_start: bool) -> Settings | None:
    """The settings of the run that `--resume` continues, which others are laid over.

    With no run there, as after a kill before its first write, settings that were given start one.
    """
    if out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")

    from ..runs.folder import RunFolder, check_destination

    check_destination(out, resume=True)
    if can_start and not (out / "config.json").exists():
        return None
    run = RunFolder(out)
    if run.kind != kind:
        raise InputError(f"{out} holds a {run.kind} run, not a {kind} run.")
    return run.settings
