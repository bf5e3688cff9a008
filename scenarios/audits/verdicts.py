"""What an audit's findings on some messages allow one to say.

Each audit gets a verdict on each kind of message: those that really arrived, side messages of each
size, sums of clients, and replies to crafted weights. Messages that say nothing are called a leak
at most once in 100 audits. That allowance is divided evenly among the kinds of message and the
attacks, so trying more of them does not raise it. The content of tables, of text and of a graph's
nodes has fixed thresholds instead, which noise stays far below.

Where the first attack finds no leak of content, a second is run that ignores the update's length:
`inverting-gradients`, `table-matching` or `graph-matching`. If that fails too, the first is run
again with the labels granted. The scorer then replays the true examples, just as an attacker
replays a guess, and makes two checks. Either of them rules out the verdict "resisted":

- The search failed if, in some tensor, the true data leaves under half the squared error of
  anything that was found.
- The client was not modelled if even the true data misses the message by more than half its length,
  beyond the noise that the channel adds.
"""

from dataclasses import dataclass, fields

from attacks.audits.audit import AUDITS, Finding, Series
from attacks.audits.content import CONTENT
from attacks.explanation import FAR_BETTER
from attacks.modality import LUCK, modality_named

from .messages import Kind, Row, by_kind
from .portfolio import FURTHER_ROLES, LABELS_GRANTED, PORTFOLIO_SIZE, attack_names, role_of

LEAKS, RESISTED, INCONCLUSIVE = "leaks", "resisted this attack", "inconclusive"
CRAFTED = "crafted_"
"""Goes before an audit's name in a study, for what a server that chose the weights learns."""

SEARCH_FAILED = (
    "The true data explains the message far better than anything that the attacks found, so the "
    "search failed where a stronger one may not."
)
FEW_BROKEN = "Some messages were broken, but so few that luck may explain it."
NOT_MODELLED = (
    "Even the true data does not replay to the message, so the attacks could not model the client."
)


@dataclass(frozen=True, eq=False)
class Attempt:
    """One attack, on the messages of one kind that an audit applies to."""

    name: str
    results: list[Row]
    findings: list[Finding]
    leaks: bool


@dataclass(frozen=True, eq=False)
class Tally:
    """One audit, over all attacks on one kind of message.

    Attributes:
        text: Says which messages these are.
        attempts: The first is that of the attack which the user chose.
        broken: How many of the `messages` any attack broke.
        caveats: Sentences on why a leak may have been missed.
    """

    audit: str
    measure: str
    kind: Kind
    text: str
    attempts: list[Attempt]
    messages: int
    broken: int
    not_applicable: str | None
    caveats: list[str]

    @property
    def leak(self) -> Attempt | None:
        return next((attempt for attempt in self.attempts if attempt.leaks), None)

    @property
    def shown(self) -> Attempt:
        """The attack that found the leak, or else the chosen one."""
        return self.leak or self.attempts[0]


def audit_names(results: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.get("audits", ())))


def tallies(audit: str, results: list[Row]) -> list[Tally]:
    """One for each kind of message. Between them they are a leak by luck once in `1 / LUCK`."""
    kinds = by_kind([result for result in results if audit in result.get("audits", ())])
    asked = sum(any("figure" in r["audits"][audit] for r in own) for own in kinds.values())
    return [_tally(audit, kind, own, LUCK / max(asked, 1)) for kind, own in kinds.items()]


def _tally(audit: str, kind: Kind, results: list[Row], luck: float) -> Tally:
    results = sorted(results, key=lambda result: role_of(result) is not None)
    stored = [result["audits"][audit] for result in results]
    by_attack: dict[str, list[Row]] = {}
    for name, result, own in zip(attack_names(results), results, stored, strict=True):
        if "not_applicable" not in own:
            by_attack.setdefault(name, []).append(result)
    # Further attacks are made only where the first fails, so luck has that many tries anyway.
    tries = max(len(by_attack), PORTFOLIO_SIZE if reads_reconstruction(audit) else 1)
    attempts = [_attempt(audit, name, own, luck / tries) for name, own in by_attack.items()]
    answered = [result for attempt in attempts for result in attempt.results]
    refusals = (own.get("not_applicable") for own in stored)
    return Tally(
        audit,
        stored[0]["measure"],
        kind,
        kind.text(results),
        attempts,
        messages=len(set(map(_message_of, answered or results))),
        broken=len({_message_of(r) for r in answered if r["audits"][audit]["broken"]}),
        not_applicable=None if attempts else next(refusals),
        caveats=list(dict.fromkeys(_caveats(audit, attempts))),
    )


def _attempt(audit: str, name: str, results: list[Row], luck: float) -> Attempt:
    stored = (result["audits"][audit] for result in results)
    findings = [Finding(**{f.name: own[f.name] for f in fields(Finding)}) for own in stored]
    series = Series(
        findings,
        [result["scores"] for result in results if result["scores"]],
        max(result["classes"] for result in results),
        modality_named(results[0]["modality"]),
        luck,
    )
    return Attempt(name, results, findings, audit in AUDITS and AUDITS.build(audit).leaks(series))


def _caveats(audit: str, attempts: list[Attempt]) -> list[str]:
    results = [result for attempt in attempts for result in attempt.results]
    caveats = [caveat for result in results for caveat in result.get("caveats", ())]
    caveats += [f.caveat for attempt in attempts for f in attempt.findings if f.caveat]
    if attempts and audit not in AUDITS:
        caveats.append(f"The verdict of {audit!r} needs its plug-in. Pass that with --plugin.")
    if any(attempt.leaks for attempt in attempts):
        return caveats
    if results and (limit := modality_named(results[0]["modality"]).never_resists):
        caveats.insert(0, limit)
    advantages: dict[tuple[str, str], list[float]] = {}
    for result in results:
        explained = result.get("explanation", {})
        advantages.setdefault(_message_of(result), []).append(explained.get("truth_advantage", 1))
        caveats += filter(None, [explained.get("caveat")])
    if any(min(own) > FAR_BETTER for own in advantages.values()):
        caveats.append(SEARCH_FAILED)
    return caveats


def gaps_in_portfolio(results: list[Row]) -> list[str]:
    """A sentence for each attack that these messages have not all met."""
    messages = set(map(_message_of, results))
    met: dict[str, set[tuple[str, str]]] = {role: set() for role in FURTHER_ROLES}
    for result in filter(lambda result: result["method"], results):
        roles = [role_of(result), LABELS_GRANTED if result.get("labels_granted") else None]
        for role in filter(None, roles):
            met[role].add(_message_of(result))
    return [f"Not every message met the attack {r!r}." for r in met if met[r] != messages]


def why_not_resisted(own: Tally, control: Tally | None, results: list[Row]) -> str | None:
    """For messages that did not leak. `results` holds all the attacks on them."""
    if own.not_applicable:
        return own.not_applicable
    if own.kind.crafted:
        return "These weights failed, and a server may choose others to suit the defence."
    if control is None or not control.leak:
        return "The attacks did not break the control."
    reasons = list(own.caveats)
    if own.broken:
        reasons.insert(0, FEW_BROKEN)
    if own.messages < control.messages:
        reasons.append("Fewer messages were attacked than of the control.")
    alike = by_kind(results)[own.kind]
    if own.audit != CONTENT and any(
        t.leak for t in tallies(CONTENT, results) if t.kind == own.kind
    ):
        reasons.append("The examples themselves were rebuilt.")
    elif not reasons and reads_reconstruction(own.audit):
        reasons = gaps_in_portfolio(alike)
    return " ".join(reasons) or None


def reads_reconstruction(audit: str) -> bool:
    return audit in AUDITS and not AUDITS[audit].has_own_attack()


def _message_of(result: Row) -> tuple[str, str]:
    """A study adds `run`, since its runs name their messages alike."""
    return result.get("run", ""), result["observation"]
