"""Run a federation into a run folder."""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from harness.core.kernels import repeatable_kernels
from harness.core.registry import SettingError
from harness.core.storage import (
    NAMES_ITS_BASE,
    START_AGAIN,
    damaged,
    save_tensors,
    sealed_bytes,
    tensor_bytes,
    write_files,
)
from harness.data.dataset import data_root
from harness.engines.simulation import cohort_of, simulate
from harness.federation.capture_plan import check_capture
from harness.federation.checkpoint import Checkpoint
from harness.federation.config import FederationConfig
from harness.federation.federation import Federation
from harness.federation.server import Server
from harness.observation import Observation
from harness.tasks.task import TASKS
from meta import Params

from ..views.formats import metric
from .captures import save_capture
from .folder import RunFolder, check_destination, writing_run
from .ownership import FINAL_MODEL
from .progress import Advance, progress_bar
from .provenance import provenance
from .rounds import RoundLog, check_recorded, check_vouched_for
from .tensorboard import import_tensorboard, tensorboard_log

Callback = Callable[[dict[str, Any]], Any]


def federate(
    config: FederationConfig,
    out: str | PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    callback: Callback | None = None,
    tensorboard: bool = False,
) -> RunFolder:
    """Train a federation, and keep its rounds, final model and captured messages in `out`.

    All settings are checked before anything is trained or written.

    **Faults.** A client that raises, or sends NaN or a bad payload, is left out of that round. Its
    state is rolled back, and the report lists it. If a worker dies, every reply of a round is bad
    or the disk is full, the run stops with the cause, and what it has stored stays intact. The
    command exits with 1 for those, and with 2 for a mistake in the settings.

    **Resuming.** After a kill or a power failure at any moment, a resume reaches the weights of an
    unbroken run, bit for bit. A line of `rounds.jsonl` that the checkpoint had not reached is
    dropped. A resume may change the engine and the device, and may raise `rounds` unless a target
    epsilon or a cosine schedule depends on them. Any other change of settings, data, model file or
    plug-in is refused, and a refused resume changes no file. An object that was passed from Python
    is stored only as the name of its type, so pass an equal one again.

    A resume is also refused, with the file's name, if `rounds.jsonl` or a file of the checkpoint is
    missing, cut short, altered or from another run. Checkpoints of older releases have checksums
    only in their clients' files. They resume, but altered server weights or two swapped client
    files go unnoticed in them.

    **Memory.** Each client's state rests in `checkpoint/clients/` between its rounds, and the mean
    is added up as replies arrive. Memory therefore does not grow with the number of clients, unless
    the aggregator needs every reply at once.

    Args:
        config: The settings.
        out: A new or empty folder. One that holds a run needs `resume` or `overwrite`, and one that
            another process is writing to is refused.
        resume: Continue the run that is there.
        overwrite: Replace the run that is there. Only files that a run writes are deleted. This
            works without a sound `config.json` if the provenance or a checkpoint shows that the
            folder is a run.
        progress: Show a progress bar.
        callback: Called with each round's line, once that round is stored. If it returns True, the
            run ends there with its model saved, and can still be resumed. The scores that only the
            last round measures are then missing.
        tensorboard: Also log each round to `out/tensorboard`. This needs the extra `tensorboard`.

    Returns:
        The run. Its `rounds()` has the measurements.
    """
    if callback is not None and not callable(callback):
        raise SettingError("callback", f"must be a function of a round's line, not {callback!r}.")
    if tensorboard:
        import_tensorboard()
    callbacks = [callback] if callback else []
    options = {"resume": resume, "overwrite": overwrite, "progress": progress}
    with serving(config, Path(out), callbacks, **options) as server, ExitStack() as stack:
        if tensorboard:
            log = tensorboard_log(Path(out), RunFolder(out).rounds())
            callbacks.insert(0, stack.enter_context(log))
        simulate(server)
    return RunFolder(out)


@contextmanager
def serving(
    config: FederationConfig,
    out: Path,
    callbacks: Sequence[Callback] = (),
    *,
    resume: bool,
    overwrite: bool,
    progress: bool = False,
) -> Iterator[Server]:
    """A server that writes to `out`, for any engine to run. All checks come before any write."""
    check_destination(out, resume=resume, overwrite=overwrite)
    resumed = RunFolder(out) if resume and (out / "config.json").exists() else None
    federation = Federation(_resolved(config, resumed))
    config = federation.config
    facts = provenance(
        federation.device, data_sha256=federation.data.digest(), code=config.source_files()
    )
    if federation.task != config.task:
        facts["task"] = TASKS.describe(federation.task)
    if federation.byzantine:
        facts["byzantine_clients"] = sorted(federation.byzantine)
    if notes := check_capture(federation):
        facts["capture_notes"] = notes
    for note in notes:
        warnings.warn(note, stacklevel=1)
    # Opened once and under the lock, since opening reads every file.
    checkpoint = functools.cache(lambda: Checkpoint(out / "checkpoint"))
    with (
        repeatable_kernels(),
        writing_run(
            out,
            "federation",
            config,
            facts,
            resume=resume,
            overwrite=overwrite,
            may_change=("rounds", "engine", "ray_address", "gpu_fraction", "data", "device"),
            check_resumed=lambda run: _check_can_continue(run, checkpoint(), config),
        ) as run,
        progress_bar("Training", progress) as advance,
    ):
        _save_partition(run, federation)
        checkpoint().remove_leftovers()
        yield Server(
            federation, checkpoint(), _Recorder(run, federation, checkpoint(), advance, callbacks)
        )


def _check_can_continue(run: RunFolder, checkpoint: Checkpoint, config: FederationConfig) -> None:
    rounds = config.rounds
    if config.uses_rounds and rounds != run.settings["rounds"]:
        raise SettingError(
            "rounds",
            f"this run's noise or rate schedule was set for {run.settings['rounds']} rounds, so "
            "that number cannot change.",
        )
    reached, rows = checkpoint.header["round"], run.rounds()
    if not reached and (len(rows) > 1 or (run.path / "model.safetensors").exists()):
        raise damaged(checkpoint.server_file, "it is missing", START_AGAIN)
    check_recorded(run.path, rows, reached)
    check_vouched_for(run.path, rows[:reached], checkpoint.server_file, checkpoint.header)
    # A last round is always measured, so one that has already run cannot become the last.
    if rounds <= reached and rounds < run.settings["rounds"]:
        raise SettingError("rounds", f"this run has already had {reached}.")


def _resolved(config: FederationConfig, resumed: RunFolder | None) -> FederationConfig:
    """With the settings that depend on this machine filled in, so that a resume repeats them."""
    threads = cohort_of(config).default_threads or torch.get_num_threads()
    if resumed is not None:
        threads = resumed.settings.get("threads", threads)
    filled = {"threads": config.threads or threads, "data": data_root(config.data)}
    model = config.model.pinned(resumed.settings.get("model") if resumed else None)
    return config.model_copy(update=filled | {"model": model})


def _save_partition(run: RunFolder, federation: Federation) -> None:
    tensors = {
        "rows": torch.from_numpy(np.concatenate(federation.shards)),
        "sizes": torch.tensor([len(rows) for rows in federation.shards]),
    }
    save_tensors(run.path / "partition.safetensors", "partition", tensors, {})


class _Recorder:
    def __init__(
        self,
        run: RunFolder,
        federation: Federation,
        checkpoint: Checkpoint,
        advance: Advance,
        callbacks: Sequence[Callback],
    ) -> None:
        self._run = run
        self._federation = federation
        self._advance = advance
        self._callbacks = callbacks
        self._checkpoint = checkpoint
        self._log = RoundLog(run.path, run.rounds()[: checkpoint.header["round"]])
        self._status = ""
        self._partition = federation.data.partition_facts(federation.shards)

    def record_round(self, row: dict[str, Any]) -> None:
        # When a finished run is extended, its model is no longer the final one.
        for name in FINAL_MODEL:
            (self._run.path / name).unlink(missing_ok=True)
        self._checkpoint.notes = self._log.append(row | self._partition)
        main = next(iter(self._federation.metrics), "loss")
        if row[main] is not None:
            self._status = f"{main} {metric(main, row[main])}"
        self._advance(row["round"] / self._federation.config.rounds, self._status)

    def record_capture(self, name: str, observation: Observation, truth: Params) -> None:
        data = self._federation.data
        about = {"class_names": list(data.class_names), "credit": data.credit}
        save_capture(self._run, name, observation, truth, **about)

    def wants_to_stop(self, row: dict[str, Any]) -> bool:
        # Compared, so that NumPy's and torch's booleans count, and other results do not.
        return True in [callback(copy.deepcopy(row)) for callback in self._callbacks]

    def record_model(self, model: nn.Module) -> None:
        blueprint, state = self._federation.blueprint, model.state_dict()
        files = blueprint.architecture.exported(model, bool(blueprint.defences))
        own = blueprint.without_base(state)
        # Last, since it marks the run as finished.
        if len(own) == len(state):
            files["model.safetensors"] = tensor_bytes(state)
        else:
            header = {"format_version": NAMES_ITS_BASE, "base": blueprint.architecture.base()}
            files["model.safetensors"] = sealed_bytes("model", own, header)
        write_files({self._run.path / name: content for name, content in files.items()})
