"""The manual. `python` and `sh` blocks run, in order, and `console` blocks are parsed."""

import ast
import gc
import importlib
import inspect
import re
import runpy
import shlex
import tomllib
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import typer
from test_public_surface import MODULES, PACKAGES, is_ours

from harness.core.registry import Registry
from scenarios.cli import app

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "docs" / "reference"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page):
    """Each fenced block's language, the file that it is to be saved as, and its text."""
    fence = re.compile(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return fence.findall(page.read_text(encoding="utf-8"))


def commands(text):
    lines = text.replace("\\\n", " ").splitlines()
    return list(filter(None, (shlex.split(line, comments=True) for line in lines)))


def check_without_running(words):
    match words:
        case ["metamonkey", name, *arguments]:
            assert typer.main.get_command(app).commands[name].make_context(name, arguments)
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text(encoding="utf-8")
        case ["python", script, *_] if script.partition("/")[0] in ("benchmarks", "scenarios"):
            assert (ROOT / script).exists()


def registries():
    import attacks  # noqa: F401  These make the registries, and fill them.
    import harness.federation.config  # noqa: F401
    import scenarios.fewshot.config
    import scenarios.views.view  # noqa: F401

    return [item for item in gc.get_objects() if type(item) is Registry]


@pytest.fixture
def _own_registries():
    """What an example registers is forgotten afterwards."""
    before = [(registry._registered, set(registry)) for registry in registries()]
    yield
    for registered, names in before:
        for name in registered.maps[0].keys() - names:
            del registered[name]


@pytest.mark.parametrize(
    "page", list(filter(blocks, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
@pytest.mark.usefixtures("_own_registries")
@pytest.mark.slow
def test_examples_run(page, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, file, text in blocks(page):
        if file:
            Path(file).write_text(text, encoding="utf-8")
        elif language == "python":
            exec(compile(text, str(page), "exec"), namespace)
        elif language == "toml":
            assert tomllib.loads(text)
        elif language == "sh":
            for program, *arguments in commands(text):
                assert program == "metamonkey", "Only a console block may hold other programs."
                assert command(*arguments)
        elif language == "console":
            for words in commands(text):
                check_without_running(words)


@cache
def public_names():
    modules = map(importlib.import_module, MODULES)
    return {f"{one.__name__}.{name}": getattr(one, name) for one in modules for name in one.__all__}


def private_names(code):
    """The dotted names of ours that code imports or reaches, and that are not public."""
    nodes, bound, used = list(ast.walk(ast.parse(code))), {}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            bound |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in bound and re.fullmatch(r"[\w.]+", rest):
                used.add(f"{bound[first]}.{rest}")

    def is_public(name):
        exported = (known for known in public_names() if known not in MODULES)
        is_exported = any(f"{name}.".startswith(f"{known}.") for known in exported)
        return name in MODULES or (is_exported and "._" not in name)

    ours = (name for name in {*used, *bound.values()} if name.partition(".")[0] in PACKAGES)
    return {name for name in ours if not is_public(name)}


@pages
def test_examples_use_only_public_names(page):
    code = "\n".join(text for language, _, text in blocks(page) if language == "python")
    assert not private_names(code)


@pytest.mark.parametrize(
    ("code", "private"),
    [
        ("import harness.core", "harness.core"),
        ("from meta.loop import adapt", "meta.loop.adapt"),
        ("import harness as h\nh.federation", "harness.federation"),
        ("from meta import optim\noptim.SGD, optim.Slots", "meta.optim.Slots"),
        ("import harness\nharness.TASKS._classes", "harness.TASKS._classes"),
    ],
)
def test_a_private_name_is_noticed(code, private):
    assert private_names(code) == {private}


@cache
def as_built(page):
    """A page's Markdown, with the generated parts of the reference in place."""
    text = page.read_text(encoding="utf-8")
    return _expand()(text) if page.parent == REFERENCE else text


@cache
def _expand():
    return runpy.run_path(str(ROOT / "docs" / "build.py"))["expand"]


def without_blocks(page):
    return re.sub(r"```.*?```", "", as_built(page), flags=re.DOTALL)


def rendered(page):
    """The objects whose docstrings a page of the reference shows."""
    return re.findall(r"^::: (\S+)", as_built(page), re.MULTILINE)


@pages
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_blocks(page)):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", without_blocks(target), re.MULTILINE)
            slugs = [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
            assert anchor in slugs + rendered(target), f"{path}#{anchor}"


@cache
def documented_constants():
    """The upper-case names and type aliases that a docstring follows, in any of our modules."""
    found = set()
    for file in (file for package in PACKAGES for file in (ROOT / package).rglob("*.py")):
        source = file.read_text(encoding="utf-8")
        if re.search(r'\n"""\S', source):
            for statement, following in pairwise(ast.parse(source).body):
                if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                    found.add(re.match(r"\w*", ast.unparse(statement))[0])
    return found


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    shown = {name for page in REFERENCE.glob("*.md") for name in rendered(page)}
    assert not public_names().keys() - shown
    for name, value in public_names().items():
        if inspect.ismodule(value) or (is_ours(value) and hasattr(value, "__qualname__")):
            # A dataclass without a docstring is given its signature as one.
            assert value.__doc__, name
            assert not value.__doc__.startswith(f"{value.__name__}("), name
        else:
            assert name.rpartition(".")[2] in documented_constants(), name


def test_every_component_has_a_docstring_and_is_in_the_reference():
    page = as_built(REFERENCE / "components.md")
    members = {registry[name] for registry in registries() for name in registry}
    # Other tests register components of their own.
    built_in = [one for one in members if is_ours(one) and ".plugins." not in one.__module__]
    assert built_in
    for member in built_in:
        assert member.__doc__, member
        _, found, after = page.partition(f"::: {member.__module__}.{member.__qualname__}\n")
        assert found, member
        assert all(f"`{key}" in after.partition("\n#")[0] for key in member.model_fields), member


def test_every_flag_is_in_the_reference():
    sections = as_built(REFERENCE / "commands.md").split("## `metamonkey ")[1:]
    helps = dict(section.split("`", 1) for section in sections)
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for one in command.params for flag in one.opts if flag.startswith("-"))
        assert all(flag in helps[name] for flag in flags), name


def test_help_explains_arguments_and_shows_defaults(command):
    assert command("maml", "--help").count("A TOML file of settings") == 1
    assert " [default: " in command("demo", "--help")


def test_the_citation_names_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    citation = (ROOT / "CITATION.cff").read_text(encoding="utf-8").splitlines()
    assert {f"version: {project['version']}", f"license: {project['license']}"} <= set(citation)
