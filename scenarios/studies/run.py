"""Run a study into a folder."""

from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from harness.core.errors import InputError
from harness.core.storage import FORMAT_VERSION, write_json
from harness.engines.ray import import_ray

from ..audits.settings import AuditSettings
from ..reports.pages import write_report
from ..reports.study_figures import remove_figures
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

    Work that `out` already holds is kept and reused, so this also resumes or extends a study. The
    tables are always those of the last call's grid. A cell with a failed seed gets the error and no
    means. A run with a damaged file fails its cell: delete its folder to have it done again.

    **What is reused.** A run's folder is named by a hash of its settings, data and plug-in code,
    and each attack's by a hash of its own settings and code.

    - After a plug-in, a model file or a component in a module of yours changes, its runs are done
      again. A Python process that has run the old file refuses to go on.
    - The same holds for the methods of a component in the script or notebook that runs the study.
      A change to a function or constant outside the class is not noticed.
    - An attack of your own that is not in a plug-in is repeated every time.
    - After MetaMonkey or a library changes, stored work is still reused, so choose a new folder.
    - A run that another version named otherwise is found by its settings and hashes. Two kinds are
      trained again: Per-FedAvg with clients of unequal size, which version 0.1 weighted wrongly,
      and runs that use Python objects or code outside a plug-in.

    **The columns of `results.csv`.** Each axis has one, under `grid.NAME` if its name is taken. A
    mean has the half-width of Student's 95% interval over seeds beside it, under `NAME_ci95`. A
    name that a spreadsheet would run as a formula gains a leading apostrophe.

    - `metric` names the task's main metric, which has columns of its own, such as `rmse`.
    - `epsilon` is local and `central_epsilon` central, each the largest over the seeds.
      `epsilon_faults` holds what the canaries' check on a central epsilon found. `epsilon_caveats`
      says if that check could not be made, or if membership beat what a local epsilon allows.
    - `leakage` and `second` are the scores that `leakage_measure` and `second_measure` name, such
      as PSNR and SSIM. `worst` is the main score of the example that leaked most.
    - `on` names the messages behind those figures, `how` the kinds of message that leaked,
      `evidence` what shows the leak, and `caveats` why a verdict is inconclusive.
    - Each other audit has the same under its name, such as `labels_verdict`. `membership_figure` is
      the AUC, and `membership_tpr` the share of members found at 1% false positives.

    Args:
        config: The settings, or the path of their TOML file.
        out: A new folder, or an earlier study's.
        jobs: How many runs go side by side. By default one, or as many as a cluster has CPUs.
        ray_address: Spread the runs over this Ray cluster. Its nodes need MetaMonkey, and the
            datasets and any `file.py:factory` model at the same paths. Plug-in files and results
            travel by themselves. A run that is interrupted there starts again from its beginning.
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
    work = planned.work
    if jobs and jobs > 1 and not ray_address:
        check_processes(min(jobs, len(work)))
    settings = config.model_dump(mode="json", fallback=lambda value: f"<{type(value).__name__}>")
    first, *others = (cell.attack for cell in planned.jobs)
    if first and all(attack == first for attack in others):
        settings["attack"] = AuditSettings(**first).of_attack(naive=False)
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
