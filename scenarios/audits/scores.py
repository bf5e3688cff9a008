"""The scorer's side of an audit. The truth is opened only here, once the attacks are over."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from attacks import Reconstruction
from attacks.audits.audit import AUDITS, Audit, Case
from attacks.audits.content import CONTENT
from attacks.explanation import Explanation
from attacks.modality import Modality, NotApplicableError, modality_named
from harness.core.storage import write_atomically, write_json
from harness.observation import Observation
from meta import Params

from ..runs.captures import load_truth
from ..runs.folder import RunFolder
from ..runs.records import PICTURE, RESULT, WORDING, Record
from ..views.view import Comparison, view_named
from .verdicts import NOT_MODELLED

Row = dict[str, Any]


def score(
    run: RunFolder,
    record: Record,
    guesses: dict[str, Any],
    folder: Path,
    *,
    lpips: bool,
    observation: Callable[[], Observation],
) -> Row:
    """Store the result with its scores and findings.

    Those that it has stand if the truth is gone, as do the findings of audits that have their own
    attack and are not in `guesses`.
    """
    result, found = record
    truth, about = load_truth(run, folder.name.rpartition("-")[0]) or (None, {})
    names, modality = about.get("class_names", ()), modality_named(result["modality"])
    if truth is not None:
        scorer = modality.score_with_lpips if lpips else modality.score
        scores = None if found is None else scorer(found, truth)
        case = Case(truth, len(names), modality, result["labels_granted"], None, found, scores)
        findings = _findings(case, guesses, result)
        result = result | {"scores": scores, "classes": len(names), "audits": findings}
        # Even where content was broken, which may be luck, and then other verdicts rest on this.
        if found is not None and "truth_advantage" not in result.get("explanation", {}):
            result["explanation"] = _explanation(observation, modality, truth, found)
    if found is not None:
        compared = Comparison(found, truth, result["scores"], names)
        view = view_named(result["modality"])
        if picture := view.picture(compared):
            write_atomically(folder / PICTURE, picture)
        if wording := view.wording(compared):
            write_json(folder / WORDING, wording)
    write_json(folder / RESULT, result)
    return result


def _findings(case: Case, guesses: dict[str, Any], result: Row) -> dict[str, Row]:
    findings = {}
    for name in AUDITS:
        audit = AUDITS.build(name)
        if name == CONTENT and "not_applicable" in result:
            findings[name] = _finding(
                audit, replace(case, guess=NotApplicableError(result["not_applicable"]))
            )
        elif name in guesses or not audit.has_own_attack():
            findings[name] = _finding(audit, replace(case, guess=guesses.get(name)))
        elif name in result.get("audits", ()):
            findings[name] = result["audits"][name]
    return findings


def _finding(audit: Audit, case: Case) -> Row:
    try:
        if isinstance(case.guess, NotApplicableError):
            raise case.guess
        found = audit.score(case)
    except NotApplicableError as reason:
        return {"measure": audit.measure, "not_applicable": str(reason)}
    plain = replace(
        found, figure=float(found.figure), baseline=float(found.baseline), broken=bool(found.broken)
    )
    return {"measure": audit.measure, **asdict(plain)}


def _explanation(
    load: Callable[[], Observation], modality: Modality, truth: Params, found: Reconstruction
) -> Row:
    """How an attack's guess compares with the truth, as an account of the message."""
    try:
        observation = load()
        explanation = Explanation(observation, modality.examples(observation.inputs, truth))
        caveat = None if explanation.is_modelled() else NOT_MODELLED
    except Exception as error:  # The client's code may be a plug-in's, which can raise anything.
        return {"caveat": f"The true data could not be replayed to check the attacks: {error}"}
    try:
        # Tokens without an order are no examples, and may be far more than the client held.
        is_ordered = found.details.get("ordered", True)
        guess = modality.examples(observation.inputs, found.tensors()) if is_ordered else None
        advantage = explanation.truth_advantage(guess)
    except (RuntimeError, IndexError, ValueError):  # The guess has no labels that the loss takes.
        advantage = explanation.truth_advantage(None)
    return {"truth_advantage": advantage, "caveat": caveat}
