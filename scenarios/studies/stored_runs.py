"""Find a study's runs by what they hold, since another version may have named them otherwise."""

import json
import re
from contextlib import suppress
from pathlib import Path

from harness.algorithms.per_fedavg import PerFedAvg
from harness.core.errors import InputError
from harness.federation.federation import Federation

from ..runs.folder import RunFolder
from ..runs.provenance import code_hashes
from ..runs.same_settings import differences
from .own_code import hashes_outside_plugins

_OBJECT = re.compile(r'"<\w+>"')


class StoredRuns:
    def __init__(self, folder: Path | None) -> None:
        self._names = {path.name for path in folder.glob("*")} if folder else set()
        self._runs: dict[str, list[RunFolder]] = {}
        for config in sorted(folder.glob("*/config.json")) if folder else ():
            with suppress(InputError):  # A damaged run is refused only by the cell that it is of.
                run = RunFolder(config.parent)
                facts = map(run.provenance().get, ("data_sha256", "code_sha256"))
                self._runs.setdefault(repr([*facts, run.settings.get("seed")]), []).append(run)

    def name(self, key: str, federation: Federation, digest: str) -> str:
        """`key`, unless only a run of another name has these settings, this data and this code."""
        config = federation.config
        if key in self._names or not self._runs or not _can_be_told_by_settings(federation):
            return key
        alike = self._runs.get(repr([digest, code_hashes(config.source_files()), config.seed]), ())
        same = (run for run in alike if not any(differences(run.settings, config, ["data"])))
        return next((run.path.name for run in same), key)


def _can_be_told_by_settings(federation: Federation) -> bool:
    """Only a run's name vouches for Python objects, and for code that is in no plug-in."""
    config = federation.config
    settings = json.dumps(config.model_dump(mode="json"))
    if config.model.runs_user_code and not config.model.source_files():
        return False
    if hashes_outside_plugins(config) or _OBJECT.search(settings):
        return False
    # Version 0.1 weighted Per-FedAvg's clients by their examples, where each should count once.
    counts = (federation.training_count(client) for client in federation.active.tolist())
    sizes = {min(count, config.max_examples or count) for count in counts}
    return not isinstance(federation.algorithm, PerFedAvg) or len(sizes) == 1
