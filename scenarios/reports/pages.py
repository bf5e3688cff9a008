"""Write a run's `report.html`."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.core.storage import write_atomically

from ..runs.folder import RunFolder
from ..views import formats
from ..views.figures import data_uri
from .attack_section import attack_section
from .damage import drawing_on
from .federation_section import federation_section
from .maml_section import maml_section
from .study_section import study_section
from .verdict_section import has_been_audited, verdict_section


def render(template: str, **values: Any) -> str:
    """Every value is escaped, so what a user named stays text."""
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(number=formats.number, percent=formats.percent, size=formats.size)
    pages.filters["data_uri"] = data_uri
    pages.filters["pretty"] = lambda value: json.dumps(value, indent=2, ensure_ascii=False)
    return pages.get_template(template).render(**values)


def write_report(run: RunFolder | str | PathLike[str]) -> Path:
    """Write one self-contained page from what the folder holds now, and return its path."""
    run = run if isinstance(run, RunFolder) else RunFolder(run)
    if run.kind == "study":
        with drawing_on(run.path / "results.json", "Run `metamonkey study` again."):
            page = render(
                "study.html", title=run.settings["title"], run=run, study=study_section(run)
            )
    else:
        page = _run_page(run)
    write_atomically(run.path / "report.html", page)
    return run.path / "report.html"


def _run_page(run: RunFolder) -> str:
    # The demo keeps further runs in sub-folders, and shows them all on one page.
    parts = [run, *(RunFolder(path.parent) for path in sorted(run.path.glob("*/config.json")))]
    return render(
        "run.html",
        title=run.path.resolve().name,
        run=run,
        federation=federation_section(run) if run.kind == "federation" else None,
        audits=[_audit(part) for part in parts if has_been_audited(part)],
        maml=next((_maml(part) for part in parts if part.kind == "maml"), None),
    )


def _audit(run: RunFolder) -> dict[str, Any]:
    attacks = attack_section(run) or {"attacks": []}  # First, since it names any damaged file.
    return attacks | {"verdict": verdict_section(run)}


def _maml(run: RunFolder) -> dict[str, Any]:
    with drawing_on(run.path / "results.json", "Delete it, and pass --resume to score again."):
        return maml_section(run)
