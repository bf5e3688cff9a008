"""MkDocs hooks: the front page from the README, and the reference from the code.

In a page of the reference, a line `<!-- NAME ARGUMENT -->` is replaced by what the function of that
name in `SECTIONS` writes. mkdocstrings then renders the docstrings that those lines name.
"""

import importlib
import inspect
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import typer

from scenarios.cli import app
from scenarios.cli.components import registries

ROOT = Path(__file__).parents[1]
CONTENTS = tomllib.loads((ROOT / "docs/reference/contents.toml").read_text(encoding="utf-8"))
OUTSIDE_DOCS = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "LICENSE": "licence.md",
}
DOCSTRING_ALONE = dict.fromkeys(
    ("members", "show_bases", "show_root_heading", "show_root_toc_entry"), False
)


def docstring(path: str, **options: Any) -> str:
    return f"::: {path}\n    options: {json.dumps(options)}"


def settings(value: Any) -> Iterator[str]:
    """A component's settings with their defaults, and the defaults that it gives a whole run."""
    if not inspect.isclass(value):
        return
    found = [
        f"`{key}` (required)"
        if field.is_required()
        else f"`{key}={field.get_default(call_default_factory=True)!r}`"
        for key, field in getattr(value, "model_fields", {}).items()
    ]
    if hasattr(value, "honours"):  # An optimizer's are those of OptimizerConfig.
        found = [f"`learning_rate={value.default_rate}`", *(f"`{key}`" for key in value.honours)]
    if found:
        yield f"**Settings:** {', '.join(found)}"
    for key, title in (("defaults", "Defaults for the run"), ("defaults_by_model", "By model")):
        if isinstance(brought := getattr(value, key, None), Mapping) and brought:
            yield f"**{title}:** `{dict(brought)}`"


def entry(path: str, **options: Any) -> Iterator[str]:
    yield docstring(path, **options)
    yield from settings(resolve_name(path))


def public(package: str) -> Iterator[str]:
    module = importlib.import_module(package)
    yield docstring(package, **DOCSTRING_ALONE)
    exported = {key: getattr(module, key) for key in sorted(module.__all__, key=str.lower)}
    for key, value in exported.items():
        # What a class inherits from a private base has no other entry.
        bases = (base for base in getattr(value, "__mro__", ()) if base.__name__ not in exported)
        inherited = [member for base in bases for member in vars(base) if member[0] != "_"]
        if not inspect.ismodule(value):
            yield from entry(f"{package}.{key}", inherited_members=inherited)


def related(page: str) -> Iterator[str]:
    for path in CONTENTS["related"][page]:
        yield from entry(path, show_root_full_path=False)


def methods(_: str) -> Iterator[str]:
    for module, heading in CONTENTS["methods"].items():
        yield f"## {heading}"
        yield from text(module)


def text(path: str) -> Iterator[str]:
    yield docstring(path, **DOCSTRING_ALONE)


def components(_: str) -> Iterator[str]:
    kinds = registries() | {
        "strategies": resolve_name("harness.ALGORITHMS"),  # The others are the aggregators.
        "modalities": resolve_name("attacks.MODALITIES"),
        "views": resolve_name("scenarios.VIEWS"),
        "inputs": resolve_name("harness.modalities.inputs.INPUTS"),
    }
    for kind, registry in kinds.items():
        yield f"## {kind.capitalize().replace('-', ' ').replace('Maml', 'MAML')}"
        for key in sorted(registry):
            member = registry[key]
            yield f"### `{key}` {{#{kind}-{key.replace('+', 'p')}}}"
            yield from text(f"{member.__module__}.{member.__qualname__}")
            yield from settings(member)


def commands(_: str) -> Iterator[str]:
    for key, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"metamonkey {key}", terminal_width=88)
        yield f"## `metamonkey {key}`\n\n```text\n{command.get_help(context)}\n```"


SECTIONS = {one.__name__: one for one in (public, related, methods, text, components, commands)}


def expand(markdown: str) -> str:
    return re.sub(
        r"^<!-- (\w+) ?(\S*) -->$",
        lambda line: "\n\n".join(SECTIONS[line[1]](line[2])) + "\n",
        markdown,
        flags=re.MULTILINE,
    )


def on_files(files: Any, config: Any) -> None:
    from mkdocs.structure.files import File  # The tests use this module without MkDocs.

    for source, page in OUTSIDE_DOCS.items():
        content = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        for other, its_page in OUTSIDE_DOCS.items():
            content = content.replace(f"]({other}", f"]({its_page}")
        files.append(File.generated(config, page, content=content))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri.startswith("reference/"):
        return expand(markdown)
    return re.sub(r"^(```\w+) file=(\S+)$", r'\1 title="\2"', markdown, flags=re.MULTILINE)
