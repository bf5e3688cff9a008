"""The scores of a run's attacks, as the terminal and the report both show them."""

from statistics import fmean
from typing import Any

from attacks.modality import modality_named

from ..audits.verdicts import audit_names, findings_of, tally
from ..views.formats import MISSING
from ..views.table import Table
from ..views.view import Measure, view_named


def attack_table(results: list[dict[str, Any]]) -> Table:
    """A row for each attack, and a mean for each group of them with equal settings."""
    scores = [result["scores"] or {} for result in results]
    groups: dict[str, list[dict[str, Any]]] = {}
    for result, score in zip(results, scores, strict=True):
        groups.setdefault(_variant(result, results), []).append(score)
    view = view_named(results[0]["modality"])
    columns = view.columns(scores)
    named = [
        (result["observation"] + _variant(result, results) + _stopped(result), score)
        for result, score in zip(results, scores, strict=True)
    ]
    if not any(map(_stopped, results)):
        named += [(f"mean{name}", view.summary(s)) for name, s in groups.items() if len(s) > 1]
    rows = [[name, *(cell(score) for cell in columns.values())] for name, score in named]
    return Table("Reconstructions", ["Message", *columns], rows, _notes(results))


def audit_table(results: list[dict[str, Any]]) -> Table:
    """A row for each audit, in each group of attacks with equal settings."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for result in filter(lambda result: result.get("audits"), results):
        groups.setdefault(_variant(result, results), []).append(result)
    rows = []
    notes: list[str] = []
    for variant, own in groups.items():
        for name in audit_names(own):
            counted, findings = tally(name, own), findings_of(name, own)
            notes += filter(None, [counted["not_applicable"], *counted["caveats"]])
            cells = [MISSING] * 3
            if findings:
                measure = audit_measure(counted["measure"], own[0]["modality"])
                figure = measure.show(fmean(finding.figure for finding in findings))
                baseline = measure.show(fmean(finding.baseline for finding in findings))
                broken = f"{counted['broken']}/{len(findings)}"
                cells = [measure.title, f"{figure} ({baseline})", broken]
            rows.append([name + variant, *cells, counted["verdict"]])
    header = ["Audit", "Measure", "Mean (baseline)", "Broken", "Verdict"]
    return Table("Audits", header, rows, list(dict.fromkeys(notes)))


def audit_measure(title: str, modality: str) -> Measure:
    """An audit with no title of its own uses the modality's main score."""
    leakage = getattr(modality_named(modality), "leakage", None)
    if title or leakage is None:
        return Measure(title or "Leakage")
    return view_named(modality).measure(leakage.main)


def _notes(results: list[dict[str, Any]]) -> list[str]:
    """Why an attack did not apply, or what it ignored: once each, after its rows."""
    about: dict[str, list[str]] = {}
    for result in results:
        refusal = [result["not_applicable"]] if result.get("not_applicable") else []
        for sentence in (*refusal, *result["details"].get("ignored", ())):
            about.setdefault(sentence, []).append(result["observation"] + _variant(result, results))
    return [
        f"{'Each attack' if len(names) == len(results) > 1 else ', '.join(names)}: {sentence}"
        for sentence, names in about.items()
    ]


def _variant(result: dict[str, Any], results: list[dict[str, Any]]) -> str:
    """The settings that set this attack apart from the others, such as ` (seed 1)`."""
    own, parts = result["settings"], []
    for key, value in own.items():
        others = [other["settings"].get(key) for other in results]
        if all(other == value for other in others) or value is None or value is False:
            continue
        if isinstance(value, dict):
            alike = [other for other in others if other and other["name"] == value["name"]]
            parts.append(value["name"])
            parts += [f"{k} {v}" for k, v in value.items() if any(o.get(k) != v for o in alike)]
        else:
            parts.append(key if value is True else f"{key} {value}")
    return f" ({', '.join(parts)})" if parts else ""


def _stopped(result: dict[str, Any]) -> str:
    return ", interrupted" if result["details"].get("interrupted") else ""
