"""Programs written against a release must keep working, so its names and arguments are pinned.

After adding to the surface, rewrite the list with `python tests/test_public_surface.py`. A line
that this changes or removes, but for a new optional argument, breaks someone's program.
"""

import importlib
import inspect
import re
from pathlib import Path

import typer
from pydantic import BaseModel

from harness.core.registry import Registry
from scenarios.cli import app

PINNED = Path(__file__).with_name("fixtures") / "public-surface.txt"
PACKAGES = ("meta", "harness", "attacks", "scenarios")
MODULES = (*PACKAGES, "meta.optim", "harness.comfy", "harness.contracts", "attacks.contracts")


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in PACKAGES


def signature(function):
    found = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()
    ]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r"<function (\S+) at 0x\w+>", r"\1", text)


def settings(component):
    return "{" + ", ".join(component.model_fields) + "}"


def describe(name, value):
    if isinstance(value, Registry):
        yield from (f"{name}[{key}] {settings(value[key])}" for key in sorted(value))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} extends {value.__base__.__name__}"
    elif inspect.isclass(value) and is_ours(value):
        yield (
            f"{name} {settings(value)}" if issubclass(value, BaseModel) else name + signature(value)
        )
        for key, member in inspect.getmembers(value, inspect.isroutine):
            if is_ours(member) and not key.startswith("_"):
                yield f"{name}.{key}{signature(member)}"
    else:
        yield name + (signature(value) if inspect.isfunction(value) else "")


def surface():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted(module.__all__):
            yield from describe(f"{path}.{name}", getattr(module, name))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"metamonkey {name} " + " ".join("|".join(option.opts) for option in command.params)


def test_nothing_that_was_released_has_changed():
    # Other tests register components of their own, so the surface may hold more.
    assert not set(PINNED.read_text().splitlines()) - set(surface())


def test_every_public_name_is_pinned():
    unregistered = {line for line in surface() if "[" not in line.partition(" ")[0]}
    assert not unregistered - set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")
