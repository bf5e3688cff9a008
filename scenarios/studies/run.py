"""Run a study into a folder."""

from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import InputError
from harness.core.storage import FORMAT_VERSION, write_json
from harness.engines.ray import import_ray

from ..reports.pages import write_report
from ..reports.study_section import remove_figures
from ..runs.folder import check_destination, writing_run
from ..runs.progress import progress_bar
from ..runs.provenance import provenance
from ..runs.sizes import check_processes
from ..runs.toml import read_config
from .config import StudyConfig
from .executors import run_here, run_in_processes, run_on_ray
from .plan import plan
from .summary import summarise


def study(
    config: StudyConfig | str | PathLike[str],
    out: str | PathLike[str],
    *,
    jobs: int | None = None,
    ray_address: str | None = None,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Train, attack and score every cell, write the tables and the report, and return the rows.

    Work that `out` already holds is kept and reused, so this also resumes or extends a study.

    Args:
        config: The settings, or the path of their TOML file.
        out: A new folder, or an earlier study's.
        jobs: How many runs go side by side. By default one, or as many as a cluster has CPUs.
        ray_address: Spread the runs over this Ray cluster.
        progress: Show a progress bar.
    """
    config = config if isinstance(config, StudyConfig) else StudyConfig(**read_config(Path(config)))
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs: must be at least 1, not {jobs}.")
    if ray_address:
        import_ray(local=False)
    folder = Path(out).resolve()
    check_destination(folder, resume=True)
    planned = plan(config, folder / "runs")
    work = [job for own in planned.jobs.values() for job in own]
    if jobs and jobs > 1 and not ray_address:
        check_processes(min(jobs, len(work)))
    settings = config.model_dump(mode="json", fallback=lambda value: f"<{type(value).__name__}>")
    settings["attack"] = planned.attack.of_attack(naive=False)
    facts = provenance(torch.device("cpu"))
    with writing_run(folder, "study", settings, facts, resume=True, may_change=settings) as run:
        # Until this study is through, an earlier one's results would pass for its own.
        for name in ("results.json", "results.csv", "table.tex", "report.html"):
            (folder / name).unlink(missing_ok=True)
        remove_figures(folder)
        if ray_address:
            finished = run_on_ray(work, folder / "runs", ray_address, jobs)
        elif jobs and jobs > 1:
            finished = run_in_processes(work, folder / "runs", jobs)
        else:
            finished = run_here(work, folder / "runs")
        outcomes = {}
        with closing(finished), progress_bar("Study", progress) as advance:
            for job, outcome in finished:
                outcomes[job] = outcome
                advance(len(outcomes) / len(work), f"{len(outcomes)} of {len(work)} runs")
        rows = summarise(planned, outcomes)
        write_json(folder / "results.json", {"format_version": FORMAT_VERSION, "cells": rows})
        write_report(run)
    return rows
