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
from harness.channel.channel import Channel
from harness.channel.messages import joined
from harness.channel.payload import fingerprint
from harness.core.devices import usable_device
from harness.core.errors import InputError
from harness.core.plugins import defining_files
from harness.core.registry import Component
from harness.core.storage import (
    FORMAT_VERSION,
    check_format,
    load_tensors,
    read_json,
    save_tensors,
    write_atomically,
    write_json,
)
from harness.models.state import trainable_parameters
from harness.observation import Observation
from meta import Params
from meta.params import LossFunction

from ..reports.comparison import comparison_png, is_graph
from ..reports.threat import threat_model
from .captures import load_observation, load_truth
from .folder import RunFolder, locked
from .progress import progress_bar
from .provenance import code_hashes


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

    def finished(self) -> tuple[dict[str, Any], attacks.Reconstruction] | None:
        """The stored attack, if it ran to its end on this very observation."""
        if not (self.record.exists() and self.tensors.exists()):
            return None
        result = read_json(self.record)
        check_format(result, self.record)
        if result.get("observation_sha256") != self.digest or result["details"].get("interrupted"):
            return None
        found, _ = load_tensors(self.tensors, "reconstruction")
        return result, attacks.Reconstruction(
            found["inputs"],
            found["labels"],
            result["method"],
            result["mismatch"],
            found.get("edge_index"),
            result["details"],
        )

    def attack(
        self, observation: Observation, method: Attack | None, progress: Callable[[float], None]
    ) -> tuple[dict[str, Any], attacks.Reconstruction]:
        start = time.monotonic()
        found = attacks.invert(
            _as_if_dense(observation) if self.settings["naive"] else observation,
            seconds=self.settings["seconds"],
            seed=self.settings["seed"],
            method=method,
            progress=progress,
        )
        if self.settings["naive"]:
            ignored = [*found.details.get("ignored", ()), *unmodelled_channel(observation, False)]
            found = dataclasses.replace(found, details=found.details | {"ignored": ignored})
        result = {
            "format_version": FORMAT_VERSION,
            "observation": self.name,
            "folder": self.folder.name,
            "observation_sha256": self.digest,
            "settings": self.settings,
            "method": found.method,
            "device": str(next(observation.model.parameters()).device),
            "seconds": time.monotonic() - start,
            "mismatch": found.mismatch,
            "details": found.details,
            "bytes": len(observation.payload),
            "threat_model": threat_model(observation),
            "scores": None,
        }
        tensors = {"inputs": found.inputs, "labels": found.labels}
        if found.edge_index is not None:
            tensors["edge_index"] = found.edge_index
        # The record goes first and comes back last, so it never describes another's tensors.
        self.record.unlink(missing_ok=True)
        save_tensors(self.tensors, "reconstruction", tensors, {})
        write_json(self.record, result)
        return result, found

    def score(
        self, result: dict[str, Any], found: attacks.Reconstruction, *, lpips: bool
    ) -> dict[str, Any]:
        """The truth is opened only here, once the attack is over and stored."""
        truth, _ = load_truth(self.run, self.name) or (None, None)
        # Stored scores stand where the truth has since been taken away.
        scores = result["scores"] if truth is None else _scores(found, truth, lpips)
        write_atomically(self.folder / "comparison.png", comparison_png(found, truth, scores))
        write_json(self.record, result | {"scores": scores})
        return result | {"scores": scores}


def _scores(found: attacks.Reconstruction, truth: Params, lpips: bool) -> dict[str, Any]:
    if is_graph(truth["inputs"]):
        if lpips:
            raise InputError("lpips: it scores images, and this is a graph.")
        graph = truth["inputs"], truth["labels"], truth["edge_index"]
        return attacks.score_graph(found, *graph, mean_features=truth["public/mean_features"])
    return attacks.score_images(
        found,
        truth["inputs"],
        truth["labels"],
        mean_image=truth["public/mean_image"],
        pool=truth.get("public/pool"),
        lpips=lpips,
    )


def _as_if_dense(observation: Observation) -> Observation:
    """The same received update, with no word of the channel that it came through."""
    origin = fingerprint(trainable_parameters(observation.model))
    sent = joined(observation.update, observation.extras)
    payload, _ = Channel().send(sent, origin=origin, seed=0)
    return dataclasses.replace(observation, channel=Channel(), payload=payload)
