"""`metamonkey study`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.core.errors import RunError

from ..views.table import Table
from . import options
from .output import print_report_path, print_table
from .settings import gather


def study(
    file: Annotated[Path, Argument(help="A TOML file with the grid.")],
    out: Annotated[
        Path | None, Option(help="The study's folder, by default runs/NAME. Its work is reused.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the cells only.")] = False,
    jobs: Annotated[int | None, Option(min=1, help="How many runs go side by side.")] = None,
    ray_address: Annotated[str | None, Option(help="A Ray cluster to spread them over.")] = None,
    data: options.Data = None,
    device: options.Device = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as attack.seconds=30."),
    ] = None,
) -> None:
    """Train a grid of federations, attack each, and weigh what leaks against what it costs."""
    settings = gather(file, {"federation.data": data, "federation.device": device}, overrides)

    import scenarios

    from ..reports.study_captions import caption
    from ..reports.study_columns import axis_title
    from ..reports.study_membership import study_membership_table
    from ..reports.study_tables import study_table
    from ..studies.plan import plan

    config = scenarios.StudyConfig(**settings)
    if dry_run:
        planned = plan(config)
        header = ["#", *map(axis_title, next(iter(planned.jobs)).labels)]
        listed = [[str(at), *cell.labels.values()] for at, cell in enumerate(planned.jobs, 1)]
        if config.audit:
            header.append("Control")
            for line, cell in zip(listed, planned.jobs, strict=True):
                line.append("" if cell.control else "yes")
        print_table(Table("Cells", header, listed))
        print(f"{len(listed)} cells, {len(planned.work)} runs. The settings are valid.")
        return
    folder = out or Path("runs", file.stem)
    rows = scenarios.study(config, folder, jobs=jobs, ray_address=ray_address, progress=True)
    print_table(study_table(rows))
    print(caption(rows))
    if (membership := study_membership_table(rows)).rows:
        print_table(membership)
    print_report_path(folder / "report.html")
    if failed := [row for row in rows if row["failures"]]:
        seed, why = next(iter(failed[0]["failures"].items()))
        first = f"Cell {failed[0]['cell']}, seed {seed}: {why}"
        raise RunError(f"{len(failed)} of {len(rows)} cells had a failed run. {first}")
