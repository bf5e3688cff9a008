"""The paragraph that opens an audit: what leaked, to whom, and what is guaranteed."""

from collections.abc import Iterator

from attacks.audits.membership import MEMBERSHIP
from harness.privacy.epsilon import most_tpr

from ..audits.epsilon import stored_check
from ..audits.messages import Kind, Row
from ..audits.run import CAPTURE_SOME
from ..audits.verdicts import Tally, audit_names, tallies
from ..runs.folder import RunFolder
from ..views.formats import rounded_up
from .attack_table import figures_of
from .membership_section import BEATS_EPSILON, beats_epsilon

_SERVERS = {False: "A server that follows the protocol", True: "A server that chooses the weights"}
_FALSE_POSITIVES = 0.01


def opening(run: RunFolder, results: list[Row]) -> str:
    """`results` are all of the run's attacks."""
    return " ".join([*_leaks(run, results), *_guarantees(run, results)])


def _leaks(run: RunFolder, results: list[Row]) -> Iterator[str]:
    if not results:
        yield f"No message was captured, so no leak was looked for. {CAPTURE_SOME}"
        return
    found = [own for audit in audit_names(results) for own in tallies(audit, results)]
    if not found:
        yield "The true data is not at hand, so nothing can be said of what leaked."
    for crafted, server in _SERVERS.items():
        audits: dict[str, list[Tally]] = {}
        for own in (own for own in found if own.kind.crafted == crafted):
            audits.setdefault(own.audit, []).append(own)
        learned = [_learned(name, own) for name, own in audits.items() if any(t.leak for t in own)]
        asked = [name for name, own in audits.items() if any(t.attempts for t in own)]
        unproven = [name for name in asked if not any(t.leak for t in audits[name])]
        missed = [f"the {name}" for name in unproven if not any(t.broken for t in audits[name])]
        if learned:
            yield f"{server} learns {_listed(learned, '; ', '; and ')}."
        who = "It" if learned else server
        if few := [f"the {name}" for name in unproven if any(t.broken for t in audits[name])]:
            yield f"{who} found {_listed(few)} of some messages, but of too few to rule out luck."
            who = "It"
        if missed:
            what = _listed(missed, last=" or ")
            yield f"{who} was not shown to learn {what}, which is no proof that it cannot."
        for name in (name for name in audits if name not in asked and not crafted):
            yield f"The audit of {name} does not apply. {audits[name][0].not_applicable}"
    if any(own.kind.probe for own in found):
        yield "Side messages went through the clients' own code, and never reached the model."
    yield from run.provenance().get("capture_notes", ())


def _learned(audit: str, kinds: list[Tally]) -> str:
    sources = []
    for own in filter(lambda own: own.leak, kinds):
        title, figure, baseline = figures_of(own)
        how = f", {own.shown.name}" if own.shown.name else ""
        sources.append(f"{own.text} ({title}: {figure}, against {baseline} with no update{how})")
    return f"the {audit} from {_listed(sources, ', from ', ' and from ')}"


def _guarantees(run: RunFolder, results: list[Row]) -> Iterator[str]:
    if run.kind != "federation" or not (rounds := run.rounds()):
        yield "No guarantee was worked out, since these messages are not those of a federation."
        return
    last = rounds[-1]
    if last["epsilon"] is None:
        yield "Nothing is guaranteed against the server."
    else:
        allowed = _allowed(last["epsilon"], last["delta"], last["privacy_unit"])
        yield f"Against the server, {allowed}"
        arrived = (own for own in tallies(MEMBERSHIP, results) if own.leak and not own.kind.probe)
        tests = ([finding.details for finding in own.shown.findings] for own in arrived)
        if any(beats_epsilon(found, last["epsilon"], last["delta"]) for found in tests):
            yield BEATS_EPSILON
        if any(Kind.of(result).probe for result in results):
            yield "That epsilon covers the messages that arrived, and no side message."
    check = stored_check(run) or {}
    if check.get("consistent") is False:
        yield "The central epsilon that the run states does not hold."
    elif "central_epsilon" in last:
        allowed = _allowed(last["central_epsilon"], last["delta"], "client")
        yield f"Against those who see only the global models, {allowed}"
    if check:
        yield from (check.get("not_applicable") or check["summary"], *check.get("caveats", ()))


def _allowed(epsilon: float, delta: float, unit: str) -> str:
    most = most_tpr(epsilon, delta, _FALSE_POSITIVES)
    share = "nearly all" if most > 0.99 else f"up to {most:.0%} of the"
    return (
        f"each {unit} has an epsilon of {rounded_up(epsilon)} at delta {delta:g}, which lets a "
        f"test find {share} members at {_FALSE_POSITIVES:.0%} false positives."
    )


def _listed(parts: list[str], between: str = ", ", last: str = " and ") -> str:
    return last.join(filter(None, [between.join(parts[:-1]), parts[-1]]))
