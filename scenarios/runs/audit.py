"""Attack a run's observations, and score each result where the truth is at hand."""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import NonNegativeInt, PositiveFloat

import attacks
from attacks.attack import ATTACKS, Attack
from attacks.ignored import unmodelled_channel
from attacks.images.perceptual import perceptual_metric
from attacks.modality import NotApplicableError, modality_name, modality_named
from harness.channel.channel import Channel
from harness.channel.messages import joined
from harness.channel.payload import fingerprint
from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.plugins import defining_files
from harness.core.registry import Component
from harness.core.storage import (
    FORMAT_VERSION,
    write_atomically,
    write_json,
)
from harness.models.state import trainable_parameters
from harness.observation import Observation
from meta.params import LossFunction

from ..reports.threat import threat_model
from ..views.view import Comparison, view_named
from .captures import load_observation, load_truth
from .folder import RunFolder, locked
from .progress import progress_bar
from .provenance import code_hashes
from .records import Record, read_record, write_record


class AuditSettings(Component):
    """The settings of `audit`."""

    method: Annotated[Attack, ATTACKS.field()] | None = None
    seconds: PositiveFloat | None = None
    seed: NonNegativeInt = 0
    naive: bool = False
    lpips: bool = False
    device: str = "cpu"

    def check(self) -> None:
        usable_device(self.device)
        if self.lpips:
            perceptual_metric()

    def of_attack(self, naive: bool) -> dict[str, Any]:
        """Those that decide what an attack finds."""
        settings = self.model_dump(mode="json", include={"method", "seconds", "seed"})
        if files := defining_files(self.method):
            settings["code_sha256"] = code_hashes(files)
        return settings | {"naive": naive}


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

        def report(share: float) -> None:
            advance((len(results) + share) / len(jobs), jobs[len(results)][0].stem)

        for file, blind in jobs:
            job = _Job(run, file, settings.of_attack(blind))
            stored = None if overwrite else job.finished()
            if stored is None:
                observation = load_observation(file, model, loss_fn, usable_device(device))
                if naive:
                    check_has_channel(observation.channel)
                stored = job.attack(observation, settings.method, report)
            report(1)
            results.append(job.score(*stored, lpips=lpips))
            if results[-1]["details"].get("interrupted"):
                break
    return results


def check_has_channel(channel: Channel) -> None:
    if channel.compressor.lossless and not channel.defences:
        raise InputError("naive: the channel is dense and undefended, so there is none to ignore.")


class _Job:
    """One attack on one observation, and its folder."""

    def __init__(self, run: RunFolder, file: Path, settings: dict[str, Any]) -> None:
        self.run, self.name, self.settings = run, file.stem, settings
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()
        key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
        self.folder = run.path / "attacks" / f"{self.name}-{key}"
        self.record = self.folder / "result.json"
        self.tensors = self.folder / "reconstruction.safetensors"

    def finished(self) -> Record | None:
        """The stored attack, if it ran to its end on this very observation."""
        if not (self.record.exists() and self.tensors.exists()):
            return None
        result, found = read_record(self.folder)
        if result.get("observation_sha256") != self.digest or result["details"].get("interrupted"):
            return None
        return result, found

    def attack(
        self, observation: Observation, method: Attack | None, progress: Callable[[float], None]
    ) -> Record:
        start = time.monotonic()
        found, outcome = None, {"method": None, "mismatch": None, "details": {}}
        try:
            found = attacks.invert(
                _as_if_dense(observation) if self.settings["naive"] else observation,
                seconds=self.settings["seconds"],
                seed=self.settings["seed"],
                method=method,
                progress=progress,
            )
        except NotApplicableError as reason:
            outcome["not_applicable"] = str(reason)
        else:
            outcome = {"method": found.method, "mismatch": found.mismatch, "details": found.details}
            if self.settings["naive"]:
                ignored = [
                    *found.details.get("ignored", ()),
                    *unmodelled_channel(observation, False),
                ]
                outcome["details"] = found.details | {"ignored": ignored}
        result = {
            "format_version": FORMAT_VERSION,
            "observation": self.name,
            "folder": self.folder.name,
            "observation_sha256": self.digest,
            "modality": modality_name(observation.inputs),
            "settings": self.settings,
            **outcome,
            "device": str(next(observation.model.parameters()).device),
            "seconds": time.monotonic() - start,
            "bytes": len(observation.payload),
            "threat_model": threat_model(observation),
            "scores": None,
        }
        write_record(self.folder, result, found)
        return result, found

    def score(
        self, result: dict[str, Any], found: attacks.Reconstruction | None, *, lpips: bool
    ) -> dict[str, Any]:
        """The truth is opened only here, once the attack is over and stored."""
        if found is None:
            return result
        truth, about = load_truth(self.run, self.name) or (None, {})
        modality = modality_named(result["modality"])
        score = modality.score_with_lpips if lpips else modality.score
        # Stored scores stand where the truth has since been taken away.
        scores = result["scores"] if truth is None else score(found, truth)
        compared = Comparison(found, truth, scores, about.get("class_names", ()))
        if picture := view_named(result["modality"]).picture(compared):
            write_atomically(self.folder / "comparison.png", picture)
        write_json(self.record, result | {"scores": scores})
        return result | {"scores": scores}


def _as_if_dense(observation: Observation) -> Observation:
    """The same received update, with no word of the channel that it came through."""
    origin = fingerprint(trainable_parameters(observation.model))
    sent = joined(observation.update, observation.extras)
    payload, _ = Channel().send(sent, origin=origin, seed=0)
    return dataclasses.replace(observation, channel=Channel(), payload=payload)
