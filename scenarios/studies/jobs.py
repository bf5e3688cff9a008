"""One run of a study: train it unless that is done, then attack it unless that is done."""

import functools
import os
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from harness.core.devices import torch_threads
from harness.core.plugins import load_file
from harness.federation.config import FederationConfig

from ..audits.epsilon import epsilon_check
from ..audits.run import audit
from ..runs.captures import load_truth
from ..runs.federate import federate
from ..runs.folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    """What a run's folder holds for one cell's attack, or why it failed."""

    rounds: list[dict[str, Any]] = field(default_factory=list)
    attacks: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    epsilon_check: dict[str, Any] = field(default_factory=dict)
    batch_size: int | None = None

    @classmethod
    def failed(cls, error: BaseException) -> "Outcome":
        return cls(error=f"{type(error).__name__}: {error}")


@dataclass(frozen=True, eq=False)
class Job:
    """All that another process, or another machine, needs.

    Attributes:
        key: The name of the run's folder.
        attacks: By the title of each cell that has this run. None stands for no audit.
        plugins: The files to load.
        sources: Their content, and that of the files beside them that they import.
    """

    key: str
    seed: int
    settings: dict[str, Any]
    attacks: dict[str, dict[str, Any] | None]
    plugins: tuple[Path, ...]
    sources: dict[Path, bytes]

    def run(self, folder: Path) -> dict[str, Outcome]:
        """For each of its cells. One that fails is a result, and the others go on."""
        try:
            return self._run(folder)
        except Exception as error:
            return self.failed(error)

    def failed(self, error: BaseException) -> dict[str, Outcome]:
        return dict.fromkeys(self.attacks, Outcome.failed(error))

    def _run(self, folder: Path) -> dict[str, Outcome]:
        located = _locate(tuple(self.sources.items()))
        for file in self.plugins:
            load_file(located[file])
        config = FederationConfig(**self.settings)
        if not (folder / "model.safetensors").exists():
            federate(config, folder, resume=True)
        run = RunFolder(folder)
        trained = Outcome(run.rounds(), batch_size=config.training.batch_size)
        if not any(self.attacks.values()):
            return dict.fromkeys(self.attacks, trained)
        run.attacks()  # Refuses a damaged record by name.
        outcomes = {}
        with torch_threads(config.threads):
            trained = replace(trained, epsilon_check=epsilon_check(run) if config.privacy else {})
            for title, attack in self.attacks.items():
                try:
                    outcomes[title] = replace(trained, attacks=_audited(run, config, attack or {}))
                except Exception as error:
                    outcomes[title] = Outcome.failed(error)
        return outcomes


def _audited(run: RunFolder, config: FederationConfig, attack: dict[str, Any]) -> list[Any]:
    """The audit's results, each with the number of examples behind its message."""
    model = config.model if config.model.runs_user_code else None
    results = audit(run, model=model, device=config.device, portfolio=True, **attack)
    if any(result["details"].get("interrupted") for result in results):
        raise KeyboardInterrupt
    counts = {
        name: len(truth[0]["labels"])
        for name in {result["observation"] for result in results}
        if (truth := load_truth(run, name))
    }
    return [result | {"examples": counts.get(result["observation"])} for result in results]


@functools.cache
def _locate(sources: tuple[tuple[Path, bytes], ...]) -> dict[Path, Path]:
    """Where each file is on this machine: in place, or else in a copy that is made now."""
    if all(path.is_file() and path.read_bytes() == content for path, content in sources):
        return {path: path for path, _ in sources}
    root = os.path.commonpath([path.parent for path, _ in sources])
    copies = Path(tempfile.mkdtemp(prefix="metamonkey-plugins-"))
    located = {path: copies / path.relative_to(root) for path, _ in sources}
    for path, content in sources:
        located[path].parent.mkdir(parents=True, exist_ok=True)
        located[path].write_bytes(content)
    return located
