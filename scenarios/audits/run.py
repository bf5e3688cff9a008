"""Attack a run's observations, and score each result where the truth is at hand."""

import functools
from os import PathLike
from typing import Any

import torch

from harness.core.devices import usable_device
from harness.core.errors import InputError
from meta.params import LossFunction

from ..runs.captures import load_observation
from ..runs.folder import RunFolder, locked
from ..runs.progress import progress_bar
from .attack import AttackJob
from .scores import score
from .settings import AuditSettings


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
) -> list[dict[str, Any]]:
    """Attack every observation of a run, and return what each `attacks/*/result.json` holds.

    Its `audits` has the finding of each of `attacks.AUDITS`, or why that does not apply.

    A finished attack of the same settings is scored again, not repeated. Ctrl-C stores the current
    attack's best so far and ends the list with it, marked `["details"]["interrupted"]`.

    Args:
        run: The run, or its folder.
        seconds: For each attack. This, `seed` and `method` go to `attacks.invert`.
        naive: Also attack each message as if it had been sent dense and undefended.
        lpips: Add LPIPS to the scores.
        device: Where the attacks run.
        model: A module, a factory or `file.py:factory`, for a model that is not built in.
        loss_fn: The client's loss, if it was not cross-entropy.
        overwrite: Repeat finished attacks.
        progress: Show a progress bar.
    """
    run = run if isinstance(run, RunFolder) else RunFolder(run)
    files = run.observations()
    if not files:
        raise InputError(
            f"{run.path} holds no observations. Run the federation with --capture ROUND, "
            "and with --max-examples N for a small batch."
        )
    settings = AuditSettings(
        method=method, seconds=seconds, seed=seed, naive=naive, lpips=lpips, device=str(device)
    )
    settings.check()
    jobs = [(file, blind) for file in files for blind in ((False, True) if naive else (False,))]
    results: list[dict[str, Any]] = []
    with locked(run.path), progress_bar("Attacking", progress) as advance:

        def report(fraction: float) -> None:
            advance((len(results) + fraction) / len(jobs), jobs[len(results)][0].stem)

        for file, blind in jobs:
            load = functools.partial(load_observation, file, model, loss_fn, usable_device(device))
            job = AttackJob(run, file, settings, blind, load)
            result, found = (None if overwrite else job.finished()) or job.attack(report)
            report(1)
            is_interrupted = result["details"].get("interrupted")
            guesses = job.guesses() if not is_interrupted else {}
            results.append(score(run, (result, found), guesses, job.folder, lpips=lpips))
            if is_interrupted:
                break
    return results
