"""The check on a run's central epsilon, which is kept in the run as `epsilon.json`."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict, fields
from itertools import chain
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from harness.core.errors import InputError, RunError
from harness.core.storage import START_AGAIN, damaged, read_json, write_json
from harness.federation.config import FederationConfig
from harness.federation.guarantee import private_mean
from harness.privacy.check import EpsilonCheck, check_epsilon
from meta import Params

from ..runs.folder import RunFolder

_FILE = "epsilon.json"
_KEYS = {field.name for field in fields(EpsilonCheck)}


def epsilon_check(run: RunFolder, overwrite: bool = False) -> dict[str, Any]:
    """Put canary clients to the run's aggregator, rebuilt from its settings. It needs no data.

    A stored result stands, unless `overwrite` is set.

    Returns:
        The fields of `EpsilonCheck` as JSON values, with None for an infinite epsilon. Or else
        `not_applicable` alone, a sentence that says why there is no result.
    """
    if run.kind != "federation":
        return {"not_applicable": "Only a federation has a central epsilon to check."}
    if not overwrite and (stored := stored_check(run)) and "not_applicable" not in stored:
        return stored
    rows, why = run.rounds(), _why_not(run)
    result = {"not_applicable": why} if why else _checked(run, rows[-1])
    write_json(run.path / _FILE, result | {"run_sha256": _fingerprint(run, rows)})
    return result


def stored_check(run: RunFolder) -> dict[str, Any] | None:
    """What `epsilon_check` last returned, unless the run has changed since."""
    with suppress(InputError):  # One that is missing or damaged is measured again.
        stored = read_json(run.path / _FILE, ["run_sha256"])
        is_current = stored.pop("run_sha256") == _fingerprint(run, run.rounds())
        if is_current and stored.keys() in ({"not_applicable"}, _KEYS) and _reads_well(stored):
            return stored
    return None


def _reads_well(stored: dict[str, Any]) -> bool:
    lists = [stored.get(key, []) for key in ("faults", "caveats")]
    if not all(isinstance(own, list) for own in lists):
        return False
    said = stored.get("not_applicable") or stored.get("summary")
    return all(isinstance(sentence, str) for sentence in chain([said], *lists))


def _why_not(run: RunFolder) -> str:
    if run.settings.get("privacy"):
        return "" if run.rounds() else "The run has not finished a round yet."
    strategy = run.settings["strategy"]
    if isinstance(strategy, dict) and str(strategy.get("strategy")).startswith("<"):
        return (
            f"The strategy was a Flower object, {strategy['strategy'].strip('<>')}, which cannot "
            f"be rebuilt from the run's folder to check any epsilon that it claims. Pass the "
            "object and its claim to harness.check_epsilon."
        )
    return "The run has no central privacy, so it claims no central epsilon to check."


def _checked(run: RunFolder, last: dict[str, Any]) -> dict[str, Any]:
    settings, weights = run.settings, _model_outline(run)
    if missing := {"central_epsilon", "central_noise_multiplier", "delta"} - last.keys():
        raise damaged(run.path / "rounds.jsonl", f"it lacks {min(missing)!r}", START_AGAIN)
    try:
        keys = "strategy", "aggregator", "privacy", "seed"
        config = FederationConfig(**{key: settings[key] for key in keys if key in settings})
    except InputError as error:
        why = f"The aggregator cannot be rebuilt from the run's folder ({error})"
        return {"not_applicable": f"{why}. If a plug-in registers it, load that first."}
    clients = last.get("active_clients", settings["clients"])
    per_round = settings.get("clients_per_round") or clients
    aggregator = private_mean(config, last["central_noise_multiplier"], per_round)
    try:
        check = check_epsilon(
            aggregator,
            epsilon=last["central_epsilon"],
            delta=last["delta"],
            clip=aggregator.settings.clip,
            rounds=last["round"],
            clients=clients,
            clients_per_round=per_round,
            weights=weights,
        )
    except (InputError, RunError) as error:
        return {"not_applicable": f"Canary clients cannot check this run. {error}"}
    if check.consistent is None:
        return {"not_applicable": check.summary}
    estimated, *interval = (e if e < math.inf else None for e in (check.estimated, *check.interval))
    lists = {"interval": interval, "faults": list(check.faults), "caveats": list(check.caveats)}
    return asdict(check) | lists | {"estimated": estimated}


def _model_outline(run: RunFolder) -> Params | None:
    """Its floating-point tensors without their values. An unfinished run has no model."""
    path = run.path / "model.safetensors"
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: torch.empty(part.get_shape(), device="meta")
                for name, part in parts.items()
                if part.get_dtype().startswith(("F", "BF"))
            }
    except SafetensorError as error:
        raise damaged(path, str(error), START_AGAIN) from None


def _fingerprint(run: RunFolder, rows: list[dict[str, Any]]) -> str:
    return hashlib.sha256(json.dumps([run.settings, rows], sort_keys=True).encode()).hexdigest()
