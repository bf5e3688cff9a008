"""A run's folder: JSON and safetensors only, one writer at a time, every write atomic."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from harness.core.errors import InputError
from harness.core.registry import Component
from harness.core.storage import (
    FORMAT_VERSION,
    PARTIAL_SUFFIX,
    START_AGAIN,
    check_format,
    damaged,
    read_json,
    write_atomically,
    write_json,
)
from harness.federation.checkpoint import read_server_state

from .ownership import looks_like_a_run, looks_like_a_study, remove_partial_files, remove_run
from .records import read_result
from .rounds import ROUNDS, as_lines, check_recorded, read_rounds
from .same_settings import as_json, differences

_LOCK = ".lock"
_SETTINGS_OF = {
    "federation": (
        *("dataset", "partition", "model", "strategy", "compressor"),
        *("clients", "rounds", "batch_norm"),
    ),
    "maml": ("dataset", "model", "algorithm", "iterations", "ways", "shots", "steps"),
    "study": ("title",),
    "inversion": (),
}
_ROUND_KEYS_OF = {
    "federation": ("accuracy", "loss", "bytes_up", "epsilon", "clients", "failures"),
    "maml": ("loss",),
}


class RunFolder:
    """An existing run. Opening one runs no code.

    A run holds JSON and safetensors only. Every write is synced and atomic, except that
    `rounds.jsonl` is appended to. A tensor file with a header has a CRC-32 in it, and the
    checkpoint also holds that of each client's file and of `rounds.jsonl`. `meta_train` lists the
    files of a few-shot run. A federation's are:

    - `config.json`: The resolved settings, with `format_version` and `kind`.
    - `provenance.json`: Library versions, the device, and hashes of the data and of your code.
    - `rounds.jsonl`: A line for each round, as `rounds` describes.
    - `model.safetensors`: The final global state dict, without a pretrained model's frozen base.
    - `adapter/`: A LoRA run's final adapter, as peft reads it.
    - `partition.safetensors`: The `rows` of the training set, client after client, and their
      `sizes`.
    - `checkpoint/`: The weights and the strategy's state, and each client's residual, local
      tensors, optimizer and algorithm state.
    - `observations/`: A file for each captured message. It is the attacker's whole view, so it is
      enough for an attack on another machine.
    - `questions/`: For membership tests, each message's candidates and public examples. The
      candidates are private examples, with no mark of which are members.
    - `epsilon.json`: The empirical check of the central epsilon.
    - `truth/`: The private batches, which are used for scoring alone.
    - `attacks/`: For each message and attack, `result.json`, the reconstruction, and a picture or,
      for text, the tokens' spellings in `comparison.json`.
    - `report.html`: One self-contained page.

    Attributes:
        path: The folder.
        kind: "federation", "inversion" or "maml".
        settings: The resolved settings, as JSON values.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        config = self.path / "config.json"
        if not config.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no config.json.")
        remedy, is_ours = START_AGAIN, looks_like_a_run(self.path)
        if not is_ours:
            remedy = "The folder may be another program's. Choose another."
        elif looks_like_a_study(self.path):
            remedy = "Delete it, and run the study again: its runs are kept."
        stored = read_json(config, ["format_version"] if is_ours else [], remedy)
        check_format(stored, config)
        self.kind: str = str(stored.get("kind"))
        if self.kind not in _SETTINGS_OF:
            raise damaged(config, "it names no known kind of run", remedy)
        if missing := [key for key in _SETTINGS_OF[self.kind] if key not in stored]:
            raise damaged(config, f"it lacks {missing[0]!r}", remedy)
        self.settings = {k: v for k, v in stored.items() if k not in ("format_version", "kind")}

    def provenance(self) -> dict[str, Any]:
        """The library versions, the device, and hashes of the data and of your code."""
        path = self.path / "provenance.json"
        remedy = (
            "Restore it from a copy, or delete it. Without it, a resume cannot tell whether the "
            "data and the code are still the same."
        )
        return read_json(path, ["versions"], remedy) if path.exists() else {}

    def rounds(self) -> list[dict[str, Any]]:
        """A dict of measurements for each line of `rounds.jsonl`.

        A last line that an interruption tore is left out. A federation's line has these keys:

        - `round`: Its number, counted from 1.
        - `loss`, and the task's metrics such as `accuracy`: The global model's scores on the test
          set, in the rounds that evaluate it.
        - `train_loss`: The mean, over the round's clients, of the loss in their training steps.
        - `bytes_up`, `bytes_down`: The measured sizes of all that clients sent and received.
        - `clients`, `failures`: How many replies were used, and why any other was not.
        - `dropped`, `skipped`: How many clients dropped out, and whether all did.
        - `client_scores`, `worst_decile_accuracy`: In the last round, the global model's main
          metric on each client's own examples, and its mean over the worst tenth of the clients.
        - `unadapted_accuracy`, `personal_accuracy`: See `Personalisation`.
        - `client_metrics`: The means of what a client algorithm of your own reports.
        - `epsilon`: The local guarantee so far. `privacy_unit` says whether it protects an
          "example" or a "client", and `privacy_relation` how the two datasets differ that the
          server cannot tell apart. If a mechanism gives no guarantee, `no_epsilon` says why.
        - `central_epsilon`: The central guarantee so far. See `CentralPrivacy`.
        - `caveats`: Any warnings.

        Tables, texts and graphs add keys of their own, which their datasets describe.
        """
        is_finished = (self.path / "model.safetensors").exists()
        rows = read_rounds(self.path, _ROUND_KEYS_OF.get(self.kind, ()))
        last = rows[-1]["round"] if rows else 0
        if self.kind == "federation":
            check_recorded(self.path, rows, last)
            if is_finished and last < self.settings["rounds"]:
                check_recorded(self.path, rows, self._rounds_of_model())
        if self.kind == "maml" and is_finished and last < self.settings["iterations"]:
            raise damaged(self.path / ROUNDS, "its last lines are missing", START_AGAIN)
        return rows

    def write_rounds(self, rows: list[dict[str, Any]]) -> None:
        """Replace `rounds.jsonl` with these lines."""
        write_atomically(self.path / ROUNDS, as_lines(rows))

    def observations(self) -> list[Path]:
        """The files for `Observation.load`."""
        return sorted((self.path / "observations").glob("[!.]*.safetensors"))

    def attacks(self) -> list[Path]:
        """The folder of each finished attack."""
        records = sorted((self.path / "attacks").glob("*/result.json"))
        for record in records:
            read_result(record.parent)
        return sorted(record.parent for record in records)

    def _rounds_of_model(self) -> int:
        """Fewer than the settings say, if the run was extended and has not got further yet."""
        with suppress(InputError):
            if reached := read_server_state(self.path / "checkpoint")[1]["round"]:
                return int(reached)
        return int(self.settings["rounds"])


def check_readable(run: RunFolder, *, attacks: bool) -> None:
    """Refuse damage to what a report needs, before new attacks take their time."""
    run.rounds()
    run.provenance()
    if attacks:
        run.attacks()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Be the only writer of a folder. The system frees the lock if the process dies."""
    lock = FileLock(path / _LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {path}.") from None
    try:
        yield
    finally:
        lock.release()


def check_destination(path: Path, *, resume: bool = False, overwrite: bool = False) -> None:
    """Refuse, before any compute, a folder that a new run would damage."""
    if resume and overwrite:
        raise InputError("Choose one of --resume and --overwrite.")
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. The run needs a folder.")
    config = path / "config.json"
    others = {p for p in path.glob("*") if p.name != _LOCK and p.suffix != PARTIAL_SUFFIX}
    if overwrite and others == {config} and not config.stat().st_size:
        return
    if overwrite and looks_like_a_run(path):
        _check_not_newer(config)
    elif config.exists():
        RunFolder(path)
        if not (resume or overwrite):
            raise InputError(
                f"{path} already holds a run. Choose another folder, or pass --resume to "
                "continue it or --overwrite to replace it."
            )
    elif others and not looks_like_a_run(path):
        raise InputError(f"{path} is not empty, and holds no run. Choose another folder.")
    elif others and not (resume and looks_like_a_study(path)):
        raise damaged(config, "it is missing", START_AGAIN)


def _check_not_newer(config: Path) -> None:
    try:
        stored = read_json(config, ["format_version"])
    except InputError:
        return
    if type(stored["format_version"]) is int and stored["format_version"] > FORMAT_VERSION:
        check_format(stored, config)


@contextmanager
def writing_run(
    path: Path,
    kind: str,
    settings: Component | dict[str, Any],
    provenance: dict[str, Any],
    *,
    resume: bool = False,
    overwrite: bool = False,
    may_change: Collection[str] = (),
    check_resumed: Callable[[RunFolder], object] = lambda run: None,
) -> Iterator[RunFolder]:
    """Start a run in `path`, or continue the one there, and hold its lock.

    A resumed run must have the same settings, but for those in `may_change`, and the same data.
    `check_resumed` may refuse it too, before any file changes.
    """
    check_destination(path, resume=resume, overwrite=overwrite)
    path.mkdir(parents=True, exist_ok=True)
    with locked(path):
        # Again, since another process may have run here since the first look.
        check_destination(path, resume=resume, overwrite=overwrite)
        if resume and (path / "config.json").exists():
            _check_same_run(RunFolder(path), kind, settings, provenance, may_change)
            check_resumed(RunFolder(path))
        remove_partial_files(path)
        if overwrite:
            kinds = {kind}
            with suppress(InputError):
                kinds.add(RunFolder(path).kind)
            remove_run(path, kinds)
        config = {"format_version": FORMAT_VERSION, "kind": kind, **as_json(settings)}
        write_json(path / "config.json", config)
        run = RunFolder(path)
        first = run.provenance()
        if first and first != provenance:
            provenance = first | {"resumed_with": provenance}
        write_json(path / "provenance.json", provenance)
        yield run


def _check_same_run(
    run: RunFolder,
    kind: str,
    settings: Component | dict[str, Any],
    provenance: dict[str, Any],
    may_change: Collection[str],
) -> None:
    if run.kind != kind:
        raise InputError(f"{run.path} holds a {run.kind} run, not a {kind} run.")
    if changed := next(differences(run.settings, settings, may_change), None):
        key, stored, given = changed
        raise InputError(
            f"{run.path} cannot be resumed with other settings: "
            f"{key} was {stored!r}, and is now {given!r}."
        )
    for key, what in (("data_sha256", "data"), ("code_sha256", "plug-in or model code")):
        if run.provenance().get(key, provenance.get(key)) != provenance.get(key):
            raise InputError(f"{run.path} cannot be resumed: its {what} has changed.")
