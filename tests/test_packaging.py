import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

import pytest
from floors import floors
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PACKAGES = ("meta", "harness", "attacks", "scenarios")
OFFLINE = "--no-deps", "--no-index", "--no-compile"


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy_sources(destination):
    leftovers = shutil.ignore_patterns("__pycache__", "build", "dist", "*.egg-info")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, destination / package, ignore=leftovers)
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, destination)


def modules(folder):
    return {file.relative_to(folder) for file in folder.rglob("*.py")}


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The wheels of meta alone and of the whole, built in that order in one checkout."""
    source = tmp_path_factory.mktemp("source")
    copy_sources(source)
    for folder in (source / "meta", source):
        python("-m", "build", "--wheel", "--no-isolation", folder)
    (alone,), (whole,) = source.glob("meta/dist/*.whl"), source.glob("dist/*.whl")
    return alone, whole


def test_help_imports_no_torch():
    code = (
        "import sys\nfrom scenarios.cli import app\n"
        "app(['federate', '--help'], standalone_mode=False)\nprint('torch' in sys.modules)"
    )
    assert python("-c", code).split()[-1] == "False"


def test_meta_can_be_vendored_and_imports_torch_alone(tmp_path):
    shutil.copytree(ROOT / "meta", tmp_path / "vendored")
    code = (
        "import sys, torch\nbefore = set(sys.modules)\nimport vendored\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    added = set(python("-c", code, cwd=tmp_path).split())
    assert added - sys.stdlib_module_names <= {"vendored", "torch"}


def test_meta_installs_alone_from_a_git_url(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    source, site = tmp_path / "source", tmp_path / "site"
    copy_sources(source)
    git = "git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--message", "All"]):
        subprocess.run([*git, *step], cwd=source, capture_output=True, check=True)
    url = f"git+{source.as_uri()}#subdirectory=meta"
    python("-m", "pip", "install", *OFFLINE, "--no-build-isolation", "--target", site, url)

    (installed,) = distributions(path=[str(site)])
    assert installed.requires == [f"torch>={floors(ROOT / 'meta')['torch']}"]
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"meta"}
    assert modules(site / "meta") == modules(source / "meta"), "See meta/pyproject.toml's packages."
    assert (site / "meta" / "py.typed").exists()
    code = (
        "import torch, meta\nweights = {'weight': torch.tensor([[3.0]])}\n"
        "model = torch.nn.Linear(1, 1, bias=False)\n"
        "print(meta.functional_forward(model, weights, torch.tensor([2.0])).item(), meta.__file__)"
    )
    printed = python("-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert printed.strip() == f"6.0 {site / 'meta' / '__init__.py'}"


def test_meta_alone_and_the_whole_replace_each_other(wheels, tmp_path):
    alone, whole = wheels
    python("-m", "venv", "--without-pip", tmp_path)
    pip = "-m", "pip", "--python", tmp_path

    def installed():
        return {file.parent.name for file in tmp_path.glob("**/site-packages/*/__init__.py")}

    for wheel, packages in ((whole, PACKAGES), (alone, ["meta"]), (whole, PACKAGES)):
        python(*pip, "install", *OFFLINE, wheel)
        assert installed() == set(packages)
    python(*pip, "uninstall", "--yes", "metamonkey")
    assert not modules(tmp_path)


def test_meta_alone_agrees_with_the_whole():
    alone, whole = project(ROOT / "meta"), project(ROOT)
    assert alone["version"] == whole["version"] + "+meta"
    assert all(alone[key] == whole[key] for key in ("name", "license", "requires-python"))
    assert (ROOT / "meta" / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_every_dependency_has_a_floor_that_the_tested_version_meets():
    lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    tested = dict(line.split("==") for line in lines if not line.startswith("#"))
    oldest = floors(ROOT)
    assert oldest.keys() - tested.keys() <= {"setuptools", "torch-scatter", "torch-sparse"}
    assert not [name for name in tested if Version(tested[name]) < Version(oldest.get(name, "0"))]


def test_a_wheel_runs_the_demo_beside_a_users_own_meta(wheels, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    python("-m", "pip", "install", *OFFLINE, "--target", site, wheels[1])
    assert not (site / "meta" / "build").exists()
    assert all((site / package / "py.typed").exists() for package in PACKAGES)

    work.mkdir()
    (work / "meta.py").write_text("raise SystemExit('the wrong meta')")
    environment = os.environ | {"PYTHONPATH": str(site)}
    arguments = "demo", "--seconds", "1", "--out", "run"
    printed = python(site / "bin" / "metamonkey", *arguments, cwd=work, env=environment)
    assert printed.splitlines()[-1] == f"Report: {work / 'run' / 'report.html'}"
    assert "after adaptation" in (work / "run" / "report.html").read_text(encoding="utf-8").lower()
