"""Check each run of a study before any compute, and name its folder by what decides it."""

import hashlib
import json
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attacks import Attack, invert
from attacks.modality import modality_name
from harness.algorithms.algorithm import ALGORITHMS
from harness.channel.compressor import COMPRESSORS
from harness.channel.defences import DEFENCES
from harness.channel.payload import fingerprint
from harness.core.devices import torch_threads
from harness.core.errors import InputError
from harness.core.plugins import defining_files, explain_failure, load_files, with_imported_siblings
from harness.core.randomness import borrowed_torch_generator, numpy_stream
from harness.core.registry import Registry, SettingError
from harness.data.dataset import LoadedData, data_root
from harness.federation.capture_plan import check_capture
from harness.federation.config import FederationConfig
from harness.federation.federation import Federation
from harness.models.architecture import MODELS
from harness.observation import Observation
from harness.tasks.task import TASKS
from harness.training.rules import RULES

from ..audits.settings import AuditSettings
from ..runs.provenance import code_hashes
from ..views.view import view_named
from .cells import Cell, expand
from .config import StudyConfig
from .jobs import Job
from .own_code import check_unchanged, classes_outside_plugins, hashes_outside_plugins
from .stored_runs import StoredRuns


@dataclass(frozen=True)
class Plan:
    """Each cell's jobs, one for each seed, and its dataset's modality.

    Cells that differ only in the attack have the same jobs.
    """

    jobs: dict[Cell, list[Job]]
    modalities: dict[Cell, str]

    @property
    def work(self) -> list[Job]:
        return list(dict.fromkeys(job for own in self.jobs.values() for job in own))


def plan(study: StudyConfig, runs: Path | None = None) -> Plan:
    """`runs` is the folder that may already hold some of them."""
    plugins = load_files(study.plugins)
    sources = {f: f.read_bytes() for file in plugins for f in with_imported_siblings(file)}
    check_unchanged(sources)
    datasets, stored = _Datasets(), StoredRuns(runs)
    modalities: dict[Cell, str] = {}
    jobs: dict[Cell, list[Job]] = {}
    by_key: dict[str, Job] = {}
    owners: dict[tuple[str, str], Cell] = {}
    for cell in expand(study):
        jobs[cell] = []
        checked = AuditSettings(**cell.attack or {})
        # An attack's hash covers its code only where that is in a plug-in file.
        overwrite = bool(classes_outside_plugins(checked.method))
        attack = cell.attack and cell.attack | {"overwrite": overwrite}
        for seed in study.grid.seed or [cell.settings.get("seed", 0)]:
            config = FederationConfig(**cell.settings | {"seed": seed})
            with _blamed_on(cell, sources):
                _check_registered(config)
                data, digest = datasets.get(config)
                federation = Federation(config, data)
                check_capture(federation)
                key = _training_key(federation, digest)
                if checked.method and not cell.control and not jobs[cell]:
                    _try_out(checked.method, federation)
                modalities[cell] = modality_name(data.inputs)
            if (owner := owners.setdefault((key, repr(checked)), cell)) is not cell:
                raise SettingError("grid", f"{cell.title!r} repeats {owner.title!r}.")
            # Built-in components hold absolute paths, which a worker in another folder needs.
            located = {
                k: v for k in ("dataset", "model") if not defining_files(v := getattr(config, k))
            }
            settings = cell.settings | located | {"seed": seed, "data": data_root(config.data)}
            if key not in by_key:
                name = stored.name(key, federation, digest)
                by_key[key] = Job(name, seed, settings, {}, plugins, sources)
            by_key[key].attacks[cell.title] = attack
            jobs[cell].append(by_key[key])
    _check_lpips(modalities)
    return Plan(jobs, modalities)


def _check_lpips(modalities: dict[Cell, str]) -> None:
    asked = {name for cell, name in modalities.items() if AuditSettings(**cell.attack or {}).lpips}
    if asked and not any("lpips" in view_named(name).measures for name in asked):
        raise SettingError("attack.lpips", "this scores images, and the study has none.")


@contextmanager
def _blamed_on(cell: Cell, plugins: Collection[Path]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In the cell {cell.title!r}: {error}") from None
    except Exception as error:
        passed = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
        for file in [file for file in passed if file in plugins][-1:]:
            cause = f"{file} raised {explain_failure(error, file)}"
            raise InputError(f"In the cell {cell.title!r}: {cause}") from error
        raise


def _check_registered(config: FederationConfig) -> None:
    """The attacker reads these back from a file, by name."""
    parts: list[tuple[Registry[Any], Any]] = [(DEFENCES, stage) for stage in config.defences]
    parts += (MODELS, config.model), (COMPRESSORS, config.compressor), (RULES, config.training.rule)
    parts.append((TASKS, config.task))
    if not (algorithm := config.parts()[0]).only_trains:
        parts.append((ALGORITHMS, algorithm))
    for registry, part in parts:
        if not registry.holds(part):
            raise InputError(f"Register the {registry.kind} {type(part).__name__} under a name.")


def _try_out(method: Attack, federation: Federation) -> None:
    """Start the attack on one undefended message, since only it knows what it applies to."""
    examples = federation.draw(int(federation.active[0]), 1)
    # A method that suits only small messages still has the smallest probe.
    sizes = [size for size in federation.config.capture.probes if isinstance(size, int)]
    if sizes and sizes[0] < examples.largest_sample():
        examples = examples.sample(sizes[0], numpy_stream(0, "trial"))
    before, after = federation.new_model(), federation.new_model()
    training, loss_fn = federation.training, federation.task.loss_fn
    with torch_threads(federation.config.threads):
        with borrowed_torch_generator(0, federation.device):
            training.run(after, examples, loss_fn=loss_fn)
        labels = (
            examples.truth()["labels"] if "labels" in federation.config.capture.grants else None
        )
        seen = Observation.from_weights(
            before, after, examples.description(), training, labels=labels, loss_fn=loss_fn
        )
        try:
            found = invert(seen, seconds=1e-3, method=method)
        except InputError as error:
            raise SettingError("attack.method", str(error)) from None
    if found.details.get("interrupted"):
        raise KeyboardInterrupt


class _Datasets:
    """Holds the last one, as cells come in the order of their datasets."""

    def __init__(self) -> None:
        self._last: tuple[Any, LoadedData, str] | None = None

    def get(self, config: FederationConfig) -> tuple[LoadedData, str]:
        dataset = config.dataset.for_model(config.model)
        if self._last is None or self._last[0] != (dataset, config.task):
            data = dataset.load_for(data_root(config.data), config.task)
            self._last = (dataset, config.task), data, data.digest()
        return self._last[1:]


def _training_key(federation: Federation, digest: str) -> str:
    """No attack setting is part of it, so a new attack needs no new training."""
    config, model = federation.config, federation.new_model()
    check_unchanged(config.source_files())
    strategy, _ = federation.aggregator.save_memory(federation.initial_server_state().memory)
    facts = {
        "settings": config.model_dump(mode="json", exclude={"data"}),
        "data": digest,
        "code": code_hashes(config.source_files()) + hashes_outside_plugins(config),
        # Settings show a Python object by its type alone.
        "objects": [repr(model), fingerprint(model.state_dict()), fingerprint(strategy)],
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:12]
