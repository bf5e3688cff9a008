"""What an audit's findings on some messages allow one to say."""

from dataclasses import fields
from typing import Any

from attacks.audits.audit import AUDITS, Finding, Series
from attacks.modality import modality_named

Row = dict[str, Any]

LEAKS, RESISTED, INCONCLUSIVE = "leaks", "resisted this attack", "inconclusive"


def audit_names(results: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.get("audits", ())))


def findings_of(name: str, results: list[Row]) -> list[Finding]:
    """Of the messages that this audit was put to, and applies to."""
    stored = (result.get("audits", {}).get(name, {}) for result in results)
    return [
        Finding(**{field.name: own[field.name] for field in fields(Finding)})
        for own in stored
        if own and "not_applicable" not in own
    ]


def tally(name: str, results: list[Row]) -> Row:
    """One audit over these attacks' results. With no control, it is never "resisted"."""
    stored = [result["audits"][name] for result in results if name in result.get("audits", ())]
    findings, leaks = findings_of(name, results), False
    caveats = [caveat for result in results for caveat in result.get("caveats", ())]
    caveats += [finding.caveat for finding in findings if finding.caveat]
    if findings and name in AUDITS:
        scored = [result for result in results if result["scores"] and "classes" in result]
        classes = max(result.get("classes", 0) for result in results)
        modality = modality_named(results[0]["modality"])
        series = Series(findings, [result["scores"] for result in scored], classes, modality)
        leaks = AUDITS.build(name).leaks(series)
    elif findings:
        caveats.append(f"The verdict of {name!r} needs its plug-in. Pass that with --plugin.")
    return {
        "measure": stored[0]["measure"] if stored else "",
        "messages": len(results),
        "broken": sum(finding.broken for finding in findings),
        "not_applicable": next(filter(None, (own.get("not_applicable") for own in stored)), None),
        "caveats": list(dict.fromkeys(caveats)),
        "verdict": LEAKS if leaks else INCONCLUSIVE,
    }


def why_inconclusive(row: Row, control: Row) -> str | None:
    """For a cell that did not leak, what keeps it from having resisted. A control is its own."""
    if row["failures"]:
        return "A seed failed."
    if row.get("not_applicable"):
        return str(row["not_applicable"])
    if row["broken"]:
        return "So little was matched that the labels and luck may explain it."
    if control["failures"]:
        return "A seed of the control failed."
    if control["verdict"] != LEAKS:
        return "The attack did not break the control."
    if row["messages"] < control["messages"]:
        return "Captured clients failed, so fewer messages were attacked than of the control."
    return " ".join(row.get("caveats", ())) or None
