"""Prints the oldest versions that pyproject.toml admits, as constraints for pip."""

import re
import tomllib
from pathlib import Path


def floors(folder):
    """Each dependency's oldest version by its name, extras included."""
    project = tomllib.loads((folder / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    found = {}
    for group in (project["dependencies"], *project.get("optional-dependencies", {}).values()):
        for requirement in group:
            match = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
            if not match:
                raise ValueError(f"{requirement!r} needs a floor, written as name>=version.")
            name, version = match.groups()
            if found.setdefault(name, version) != version:
                raise ValueError(f"{name} has two floors, {found[name]} and {version}.")
    return found


if __name__ == "__main__":
    for name, version in floors(Path(__file__).parents[1]).items():
        print(f"{name}=={version}")
