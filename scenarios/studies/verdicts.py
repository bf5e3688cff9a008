"""A cell's verdicts: each audit on each kind of message, set beside the same of its control."""

import re
from dataclasses import asdict, dataclass
from statistics import fmean

from attacks.audits.content import CONTENT

from ..audits.messages import Row
from ..audits.verdicts import (
    CRAFTED,
    INCONCLUSIVE,
    LEAKS,
    RESISTED,
    Attempt,
    Tally,
    audit_names,
    reads_reconstruction,
    tallies,
    why_not_resisted,
)
from .evidence import evidence
from .intervals import interval

_MISSING = "Messages that leak in the control were not captured here."


@dataclass(frozen=True, eq=False)
class Evidence:
    """All attacks on the messages of a cell, over its seeds."""

    results: list[Row]
    has_failures: bool
    questions: dict[str, list[Tally]]

    @classmethod
    def of(cls, results: list[Row], has_failures: bool) -> "Evidence":
        questions: dict[str, list[Tally]] = {CONTENT: []}
        for audit in audit_names(results):
            for own in tallies(audit, results):
                if own.attempts or not own.kind.crafted:
                    questions.setdefault(CRAFTED * own.kind.crafted + audit, []).append(own)
        return cls(results, has_failures, questions)

    def like(self, question: str, other: Tally | None) -> Tally | None:
        alike = (
            own for own in self.questions.get(question, ()) if other and own.kind == other.kind
        )
        return next(alike, None)

    def most_telling(self, question: str) -> Tally | None:
        """The kind that is broken most often, and of those the smallest, where a defence has least
        help. An audit that suits any size prefers the messages that arrived.
        """
        known = self.questions.get(question, [])
        if leaking := [own for own in known if own.leak]:
            real = [t for t in leaking if not (t.kind.probe or reads_reconstruction(t.audit))]
            return max(real or leaking, key=_exposure)
        return next((own for own in known if own.attempts), next(iter(known), None))

    def shown(self, question: str, control: "Evidence") -> Tally | None:
        """The kind whose figures stand in the row. It is the same for all cells of a control."""
        return self.like(question, control.most_telling(question)) or self.most_telling(question)


def judged(question: str, cell: Evidence, control: Evidence) -> Row:
    """It leaks if any kind of message does. It resists if all do that leak in the control."""
    known, shown = cell.questions[question], cell.shown(question, control)
    whys = {own: _why(question, own, cell, control) for own in known}
    leaking = [own for own in known if own.leak]
    leak = next(iter(leaking), None)
    why = None
    if leak is None:
        decisive = [own for own in control.questions.get(question, ()) if own.leak]
        ours = [cell.like(question, own) for own in decisive] or [shown]
        reasons = (whys[own] if own else _failure(cell, control) or _MISSING for own in ours)
        # Several kinds of message often share some of their reasons.
        sentences = (one for text in reasons if text for one in re.split(r"(?<=\.) ", text))
        why = " ".join(dict.fromkeys(sentences)) or None
    is_plain = sum(bool(own.attempts) for own in known) == 1 and not (leak and leak.shown.name)
    how = [own.text + (f" ({own.shown.name})" if own.shown.name else "") for own in leaking]
    first = shown.attempts[0] if shown and shown.attempts else None
    told = shown if shown and shown.leak else leak
    return {
        "measure": shown.measure if shown else "",
        "on": shown.text if shown else "",
        "messages": shown.messages if shown else 0,
        "broken": shown.broken if shown else 0,
        **_figures(first if not cell.has_failures else None),
        "not_applicable": shown.not_applicable if shown else None,
        "caveats": shown.caveats if shown else [],
        "verdict": _verdict(leak, why),
        "how": None if is_plain else " and from ".join(how) or None,
        "evidence": told and evidence(told, [own for own in leaking if own is not told]),
        "why": why,
        "examples": shown and _client_size(shown),
        "is_probe": bool(shown and shown.kind.probe),
        # A reconstruction's are in the row's other figures.
        "findings": [asdict(f) for f in first.findings]
        if first and not reads_reconstruction(question.removeprefix(CRAFTED))
        else [],
        "kinds": [_kind(own, whys[own]) for own in known],
    }


def _why(question: str, own: Tally, cell: Evidence, control: Evidence) -> str | None:
    if own.leak:
        return None
    theirs = control.like(question, own)
    return _failure(cell, control) or why_not_resisted(own, theirs, cell.results)


def _failure(cell: Evidence, control: Evidence) -> str | None:
    if cell.has_failures:
        return "A seed failed."
    return "A seed of the control failed." if control.has_failures else None


def _verdict(leak: Tally | None, why: str | None) -> str:
    return LEAKS if leak else INCONCLUSIVE if why else RESISTED


def _kind(own: Tally, why: str | None) -> Row:
    attacks = [
        {
            "attack": attempt.name,
            "messages": len(attempt.findings),
            "broken": sum(finding.broken for finding in attempt.findings),
            "leaks": attempt.leaks,
            **_figures(attempt),
        }
        for attempt in own.attempts
    ]
    verdict = _verdict(own if own.leak else None, why)
    size = _client_size(own)
    return {"on": own.text, "examples": size, "verdict": verdict, "why": why, "attacks": attacks}


def _client_size(own: Tally) -> float | None:
    """The mean number of examples that one client put into these messages."""
    results = [r for attempt in own.attempts[:1] for r in attempt.results if r.get("examples")]
    sizes = [r["examples"] / r.get("message", {}).get("clients", 1) for r in results]
    return fmean(sizes) if sizes else None


def _figures(attempt: Attempt | None) -> Row:
    if attempt is None:
        return {"figure": None, "baseline": None}
    seeds: dict[str, list[tuple[float, float]]] = {}
    for result, finding in zip(attempt.results, attempt.findings, strict=True):
        seeds.setdefault(result["run"], []).append((finding.figure, finding.baseline))
    figures, baselines = (
        [fmean(pair[at] for pair in own) for own in seeds.values()] for at in (0, 1)
    )
    return {"figure": interval(figures), "baseline": interval(baselines)}


def _exposure(own: Tally) -> tuple[float, float, float]:
    margin = fmean(finding.figure - finding.baseline for finding in own.shown.findings)
    return own.broken / own.messages, -(_client_size(own) or 0), margin
