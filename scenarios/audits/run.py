"""Attack a run's observations, and score each result where the truth is at hand."""

import functools
import warnings
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from attacks.audits.content import CONTENT
from attacks.modality import modality_named
from harness.core.devices import full_precision, usable_device
from harness.core.errors import InputError
from harness.observation import Observation
from meta.params import LossFunction

from ..runs.captures import load_observation, load_question, load_truth
from ..runs.folder import RunFolder, locked
from ..runs.progress import progress_bar
from .attack import AttackJob
from .portfolio import FURTHER_ROLES, LABELS_GRANTED, role_of, settings_for
from .scores import score
from .settings import AuditSettings
from .verdicts import tallies

CAPTURE_SOME = (
    "Run the federation with --capture ROUND, and with --probe N for side messages of N examples."
)


def audit(
    run: RunFolder | str | PathLike[str],
    *,
    seconds: float | None = None,
    seed: int = 0,
    method: Any = None,
    naive: bool = False,
    lpips: bool = False,
    device: str | torch.device = "cpu",
    model: Any = None,
    loss_fn: LossFunction | None = None,
    overwrite: bool = False,
    progress: bool = False,
    portfolio: bool = False,
    clock: str = "wall",
) -> list[dict[str, Any]]:
    """Attack every captured message of a run, and score the results where the truth is at hand.

    It returns a dict for each message and attack, which is also stored as `attacks/*/result.json`.
    There, `scores` holds the reconstruction's scores, and `audits` the finding of each of
    `attacks.AUDITS`, or why that does not apply. Call `write_report` afterwards for the page.
    Unlike `metamonkey audit`, this does not check a central epsilon.

    A finished attack of the same settings is scored again, not repeated. Ctrl-C stores the current
    attack's best so far and ends the list with it, marked `["details"]["interrupted"]`.

    Args:
        run: The run, or its folder.
        seconds: The time for each attack on each message. Without it, each does a fixed amount of
            work.
        seed: The source of the attacks' randomness.
        method: The attack, as `attacks.invert` takes it. By default it is the strongest that
            applies.
        naive: Also attack each message as if it had been sent dense and undefended.
        lpips: Add the perceptual distance LPIPS to the scores of images.
        device: Where the attacks run.
        model: A module, a factory or `file.py:factory`, for a model that is not built in.
        loss_fn: The client's loss, if it was neither cross-entropy nor a registered task.
        overwrite: Repeat finished attacks.
        progress: Show a progress bar.
        portfolio: Where the content does not leak, go on to a scale-invariant attack, and then to
            one that is granted the labels. Their results name that under `["settings"]["role"]`. A
            message that an attack refuses or diverges on then gets the reason, and no error.
        clock: With "cpu", `seconds` are this process's CPU time over all its threads, so other load
            on the machine does not weaken the attacks.
    """
    run = run if isinstance(run, RunFolder) else RunFolder(run)
    files = run.observations()
    if not files:
        raise InputError(f"{run.path} holds no observations. {CAPTURE_SOME}")
    settings = AuditSettings(
        method=method,
        seconds=seconds,
        seed=seed,
        naive=naive,
        lpips=lpips,
        device=str(device),
        clock=clock,
    )
    settings.check()
    place = usable_device(device)
    results: list[dict[str, Any]] = []

    def load(file: Path, role: str | None) -> Observation:
        observation = load_observation(file, model, loss_fn, place)
        if role == LABELS_GRANTED and (truth := load_truth(run, file.stem)):
            return replace(observation, labels=truth[0]["labels"].to(place))
        return observation

    def job(file: Path, own: AuditSettings, blind: bool, role: str | None = None) -> AttackJob:
        return AttackJob(run, file, own, blind, functools.partial(load, file, role), role)

    def further_jobs(role: str) -> list[AttackJob]:
        wanted = _still_open(results, role)
        own = settings_for(role, settings, modality_named(results[0]["modality"]))
        return [job(file, own, False, role) for file in files if own and file.stem in wanted]

    with locked(run.path), full_precision(place), progress_bar("Attacking", progress) as advance:
        for role in (None, *FURTHER_ROLES) if portfolio else (None,):
            views = (False, True) if naive else (False,)
            jobs = (
                further_jobs(role) if role else [job(f, settings, b) for f in files for b in views]
            )
            for done, own in enumerate(jobs):

                def report(fraction: float, done: int = done, jobs: list[AttackJob] = jobs) -> None:
                    advance((done + fraction) / len(jobs), jobs[done].title)

                results.append(_examine(run, own, report, lpips, overwrite, portfolio))
                if results[-1]["details"].get("interrupted"):
                    return results
    return results


def _examine(
    run: RunFolder,
    job: AttackJob,
    report: Callable[[float], None],
    lpips: bool,
    overwrite: bool,
    may_refuse: bool,
) -> dict[str, Any]:
    # A further attack's warnings are about settings that the user did not choose.
    with closing(job), warnings.catch_warnings(action="ignore" if "role" in job.settings else None):
        result, found = (None if overwrite else job.finished()) or job.attack(report, may_refuse)
        report(1)
        guesses = {}
        if not (result["details"].get("interrupted") or role_of(result)):
            guesses = job.guesses(result, functools.partial(load_question, run, job.name))
        record = result, found
        return score(run, record, guesses, job.folder, lpips=lpips, observation=job.observation)


def _still_open(results: list[dict[str, Any]], role: str) -> set[str]:
    """The messages of each kind whose content has not leaked, where `role` may do more."""
    return {
        result["observation"]
        for tally in tallies(CONTENT, results)
        if tally.attempts and not (tally.leak or tally.kind.crafted)
        for result in tally.attempts[0].results
        if not (role == LABELS_GRANTED and result["labels_granted"])
    }
