"""`metamonkey report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from . import options
from .output import print_report_path


def report(
    folder: Annotated[Path, Argument(help="A run folder.")], plugins: options.Plugins = None
) -> None:
    """Write a run's report.html again, from what its folder holds."""
    import scenarios
    from harness.core.plugins import load_files

    load_files(plugins or ())
    print_report_path(scenarios.write_report(folder))
