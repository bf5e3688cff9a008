"""Meta-train into a run folder."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch

from harness.core.kernels import repeatable_kernels
from harness.core.storage import (
    FORMAT_VERSION,
    START_AGAIN,
    damaged,
    tensor_bytes,
    write_atomically,
    write_json,
)

from ..runs.folder import RunFolder, check_destination, writing_run
from ..runs.progress import progress_bar
from ..runs.provenance import provenance
from ..runs.rounds import RoundLog, check_recorded, check_vouched_for
from .baseline import fine_tuning_baseline
from .config import MamlConfig
from .experiment import Experiment
from .training import Training

_CHECKPOINT = "checkpoint/training.safetensors"


@repeatable_kernels()
def meta_train(
    config: MamlConfig,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> RunFolder:
    """Meta-train, keep the weights that do best on validation tasks, and score them on test tasks.

    Scores come with the half-width of Student's 95% interval over tasks, which leaves out the
    variation between seeds. The run folder holds:

    - `config.json`: The resolved settings.
    - `provenance.json`: Library versions, the device, the number of threads and the data's hash.
    - `rounds.jsonl`: A line for each validation, with `round` (the iteration), `train_loss`,
      `loss`, `accuracy` where there are classes, and the half-widths `loss_ci95` and
      `accuracy_ci95`.
    - `model.safetensors`: The learner's state at its best validation: `model.*`, and any learned
      rates and statistics.
    - `results.json`: The `test` scores, the `adaptation` curve, the chosen `validation` line,
      `batch_norm`, and each split's `classes` or the sinusoid `fit`.
    - `checkpoint/`: The learner, Adam's state and the best state so far.
    - `report.html`, which the command or `write_report` adds: The learning and adaptation curves,
      and for sinusoids the fit before and after adaptation.

    A resumed run continues from its last validation. On the same CPU with the same number of
    threads, it ends with the bytes of an unbroken run. Only `data` and `device` may change:
    `iterations` cannot, since the schedule depends on it. A damaged checkpoint or `rounds.jsonl` is
    refused by name. A run on a graph that an earlier version began resumes too, but draws other
    dropout masks than that version would.

    Args:
        config: The settings.
        out: A new or empty folder.
        resume: Continue the run that is there, to the weights that it would have reached unbroken.
        overwrite: Replace it.
        progress: Show progress bars.
    """
    path = Path(out)
    check_destination(path, resume=resume, overwrite=overwrite)
    experiment = Experiment(config)
    digest, threads = experiment.tasks.digest(), torch.get_num_threads()
    training = Training(experiment)
    recorded: list[dict[str, Any]] = []
    with writing_run(
        path,
        "maml",
        config,
        provenance(experiment.device, threads=threads, data_sha256=digest),
        resume=resume,
        overwrite=overwrite,
        may_change=("data", "device"),
        check_resumed=lambda run: recorded.extend(_take_up(run, training)),
    ) as run:
        _train(training, config.iterations, run, recorded, progress)
        write_atomically(path / "model.safetensors", tensor_bytes(training.best))
        experiment.learner.load_state_dict(training.best)
        write_json(path / "results.json", _test(experiment, training.best_row, progress))
    return run


def _take_up(run: RunFolder, training: Training) -> list[dict[str, Any]]:
    """Load the run's checkpoint, and return the rows that it has reached."""
    checkpoint = run.path / _CHECKPOINT
    if not checkpoint.exists() and len(run.rounds()) > 1:
        raise damaged(checkpoint, "it is missing", START_AGAIN)
    header = training.load(checkpoint) if checkpoint.exists() else {}
    # An older checkpoint holds every row, and was written before the last of their lines.
    rows = run.rounds()[: training.validations] if "validations" in header else training.rows
    check_recorded(run.path, rows, training.validations)
    check_vouched_for(run.path, rows, checkpoint, header)
    return rows


def _train(
    training: Training,
    iterations: int,
    run: RunFolder,
    recorded: list[dict[str, Any]],
    progress: bool,
) -> None:
    log = RoundLog(run.path, recorded)
    with progress_bar("Meta-training", progress) as advance:
        for iteration, validated in training.iterate():
            if validated:
                training.save(run.path / _CHECKPOINT, log.append(training.rows[-1]))
            advance(iteration / iterations, _status(training.rows[-1]))
        advance(1, _status(training.rows[-1]))


def _status(row: dict[str, Any]) -> str:
    if row["loss"] is None:
        return "validation diverged"
    if "accuracy" in row:
        return f"validation accuracy {row['accuracy']:.1%}"
    return f"validation loss {row['loss']:.3f}"


def _test(experiment: Experiment, chosen: dict[str, Any], progress: bool) -> dict[str, Any]:
    config = experiment.config
    points = max(config.steps, config.curve_steps) + 1
    curve = []
    with progress_bar("Testing", progress) as advance:
        for steps in range(points):
            curve.append({"steps": steps, **experiment.evaluate("test", config.test_tasks, steps)})
            advance(len(curve) / points, "")
    return {
        "format_version": FORMAT_VERSION,
        "batch_norm": experiment.batch_norm,
        "validation": chosen,
        "test": {"tasks": config.test_tasks, **curve[config.steps]},
        "adaptation": curve,
        **fine_tuning_baseline(experiment),
        **experiment.tasks.facts(experiment.learner),
    }
