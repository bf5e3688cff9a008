"""`metamonkey audit`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from harness.core.errors import InputError

from . import options
from .output import INTERRUPTED, print_paragraph, print_report_path, print_table


def audit(
    folder: Annotated[Path, Argument(help="A run folder.")],
    seconds: Annotated[float, Option(help="The time for each attack on each message.")] = 10,
    seed: Annotated[int, Option(help="The attacks' randomness.")] = 0,
    model: Annotated[str | None, Option(help="file.py:factory, for a model of your own.")] = None,
    lpips: options.Lpips = False,
    device: Annotated[str, Option(help="Such as cpu or cuda:0.")] = "cpu",
    plugins: options.Plugins = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Repeat finished work.")] = False,
) -> None:
    """Say what a run's messages leak (content, labels, membership), and check its epsilon."""
    import scenarios
    from harness.core.plugins import load_files

    from ..audits.epsilon import epsilon_check
    from ..audits.settings import AuditSettings
    from ..reports.verdict_section import verdict_section
    from ..runs.folder import check_readable

    load_files(plugins or ())
    settings = AuditSettings(seconds=seconds, seed=seed, lpips=lpips, device=device)
    run = scenarios.RunFolder(folder)
    if run.kind not in ("federation", "inversion"):
        raise InputError(f"{folder} holds a {run.kind} run, which has no messages of its own.")
    check_readable(run, attacks=not overwrite)
    is_interrupted = False
    if run.observations():
        results = scenarios.audit(
            run, **dict(settings), model=model, overwrite=overwrite, progress=True, portfolio=True
        )
        is_interrupted = bool(results[-1]["details"].get("interrupted"))
    if not is_interrupted:
        epsilon_check(run, overwrite)
    section = verdict_section(run)
    print_paragraph(section["opening"])
    for table in section["tables"]:
        print_table(table)
    print_report_path(scenarios.write_report(run))
    if is_interrupted:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        raise Exit(INTERRUPTED)
