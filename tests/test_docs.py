"""The manual's examples. `python` and `sh` blocks run, in order; `console` blocks are parsed."""

import gc
import re
import shlex
from pathlib import Path

import pytest
import typer

from harness.core.registry import Registry
from scenarios.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    """Each fenced block's language, the file that it is to be saved as, and its text."""
    fence = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return fence.findall(page.read_text(encoding="utf-8"))


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("metamonkey ")
    ]


@pytest.fixture
def _own_registries():
    """What an example registers is forgotten afterwards."""
    import attacks  # noqa: F401  The built-in components must be there before the copy.
    import harness.federation.config  # noqa: F401

    registries = [item for item in gc.get_objects() if type(item) is Registry]
    before = [(registry._registered, set(registry)) for registry in registries]
    yield
    for registered, names in before:
        for name in registered.maps[0].keys() - names:
            del registered[name]


@pages
@pytest.mark.usefixtures("_own_registries")
def test_examples_run(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, file, text in blocks(page):
        if file:
            Path(file).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, str(page), "exec"), namespace)
        elif language == "sh":
            for arguments in commands(text):
                assert command(*arguments)
        elif language == "console":
            for name, *arguments in commands(text):
                assert typer.main.get_command(app).commands[name].make_context(name, arguments)


@pages
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs, f"{path}#{anchor}"
