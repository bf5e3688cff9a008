"""The scorer's side of an audit. The truth is opened only here, once the attacks are over."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from attacks.audits.audit import AUDITS, Audit, Case
from attacks.modality import NotApplicableError, modality_named
from harness.core.storage import write_atomically, write_json

from ..runs.captures import load_truth
from ..runs.folder import RunFolder
from ..runs.records import PICTURE, RESULT, Record
from ..views.view import Comparison, view_named


def score(
    run: RunFolder, record: Record, guesses: dict[str, Any], folder: Path, *, lpips: bool
) -> dict[str, Any]:
    """Store the result with its scores and findings. Those it has stand if the truth is gone."""
    result, found = record
    truth, about = load_truth(run, folder.name.rpartition("-")[0]) or (None, {})
    names, modality = about.get("class_names", ()), modality_named(result["modality"])
    if truth is not None:
        scorer = modality.score_with_lpips if lpips else modality.score
        scores = None if found is None else scorer(found, truth)
        case = Case(truth, len(names), modality, result["labels_granted"], None, found, scores)
        findings = {
            name: _finding(AUDITS.build(name), replace(case, guess=guesses.get(name)))
            for name in AUDITS
            if name in guesses or AUDITS[name].guess is Audit.guess
        }
        result = result | {"scores": scores, "classes": len(names), "audits": findings}
    if found is not None:
        compared = Comparison(found, truth, result["scores"], names)
        if picture := view_named(result["modality"]).picture(compared):
            write_atomically(folder / PICTURE, picture)
    write_json(folder / RESULT, result)
    return result


def _finding(audit: Audit, case: Case) -> dict[str, Any]:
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
