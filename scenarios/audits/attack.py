"""The attacker's side of an audit. It is handed an Observation, and never opens the truth."""

import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import attacks
from attacks.audits.audit import AUDITS
from attacks.ignored import unmodelled_channel
from attacks.modality import NotApplicableError, modality_name
from attacks.stand_in import unmodelled
from harness.channel.channel import Channel
from harness.channel.messages import joined
from harness.channel.payload import fingerprint
from harness.core.errors import InputError, RunError
from harness.core.randomness import borrowed_torch_generator, derive_seed
from harness.core.storage import FORMAT_VERSION
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.observation.message import LACKS_STATE, LACKS_WEIGHTS
from meta import Params

from ..runs.folder import RunFolder
from ..runs.records import RESULT, TENSORS, Record, read_record, write_record
from .messages import message_facts
from .settings import AuditSettings, check_has_channel
from .threat import threat_model


class AttackJob:
    """One attack on one observation, and its folder. `load` is called only if it must be."""

    def __init__(
        self,
        run: RunFolder,
        file: Path,
        settings: AuditSettings,
        naive: bool,
        load: Callable[[], Observation],
        role: str | None = None,
    ) -> None:
        self.name, self.settings = file.stem, settings.of_attack(naive)
        self.title = f"{self.name}, {role}" if role else self.name
        if role:
            self.settings["role"] = role
        self.digest = hashlib.sha256(file.read_bytes()).hexdigest()
        key = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()[:8]
        self.folder = run.path / "attacks" / f"{self.name}-{key}"
        self._method, self._is_compared = settings.method, settings.naive
        self.observation = functools.cache(load)

    def close(self) -> None:
        """Free the Observation."""
        self.observation.cache_clear()

    def finished(self) -> Record | None:
        """The stored attack, if it ran to its end on this very observation."""
        if not all((self.folder / name).exists() for name in (RESULT, TENSORS)):
            return None
        result, found = read_record(self.folder)
        if result.get("observation_sha256") != self.digest or result["details"].get("interrupted"):
            return None
        if "caveats" not in result:
            with suppress(InputError):  # Scoring again needs no model, so none may be given.
                result["caveats"] = unmodelled(self.observation())
        return result, found

    def attack(self, progress: Callable[[float], None], may_refuse: bool) -> Record:
        """With `may_refuse`, an attack that refuses this message, or diverges, gives its reason."""
        observation = self.observation()
        if self._is_compared:
            check_has_channel(observation.channel)
        start = time.monotonic()
        found = None
        outcome: dict[str, Any] = {"method": None, "mismatch": None, "details": {}}
        try:
            found = attacks.invert(
                self._as_attacked(),
                seconds=self.settings["seconds"],
                seed=self.settings["seed"],
                method=self._method,
                progress=progress,
                clock=time.process_time if "clock" in self.settings else time.monotonic,
            ).to("cpu")
        except (InputError, RunError) as reason:
            if not (may_refuse or isinstance(reason, NotApplicableError)):
                raise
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
            "message": message_facts(observation, self.name),
            "settings": self.settings,
            **outcome,
            "device": str(next(observation.model.parameters()).device),
            "seconds": time.monotonic() - start,
            "bytes": len(observation.payload),
            "labels_granted": observation.labels is not None,
            "caveats": unmodelled(observation)
            + [said for said in observation.caveats if said in (LACKS_STATE, LACKS_WEIGHTS)],
            "threat_model": threat_model(observation),
            "scores": None,
        }
        write_record(self.folder, result, found)
        return result, found

    def guesses(self, result: dict[str, Any], question: Callable[[], Params]) -> dict[str, Any]:
        """Of the audits that have their own attack. One that does not apply gives its error.

        A built-in one that `result` has the finding of is not repeated. A plug-in may have changed.
        """
        guesses, seed = {}, self.settings["seed"]
        for name in (name for name in AUDITS if AUDITS[name].has_own_attack()):
            is_built_in = AUDITS[name].__module__.startswith("attacks.")
            if is_built_in and "figure" in result.get("audits", {}).get(name, ()):
                continue
            asked = question()
            try:
                seen = self._as_attacked()
            except InputError as reason:  # A stored attack is scored again without its model.
                guesses[name] = NotApplicableError(str(reason))
                continue
            device = next(seen.model.parameters()).device
            try:
                with borrowed_torch_generator(derive_seed(seed, "audit"), device):
                    guesses[name] = AUDITS.build(name).answer(seen, asked, seed)
            except NotApplicableError as reason:
                guesses[name] = reason
        return guesses

    def _as_attacked(self) -> Observation:
        return _as_if_dense(self.observation()) if self.settings["naive"] else self.observation()


def _as_if_dense(observation: Observation) -> Observation:
    """The same received update, with no word of the channel that it came through."""
    origin = fingerprint(trainable_parameters(observation.model))
    sent = joined(observation.update, observation.extras)
    payload, _ = Channel().send(sent, origin=origin, seed=0)
    return dataclasses.replace(observation, channel=Channel(), payload=payload)
