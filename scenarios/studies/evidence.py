"""Say what a verdict of "leaks" rests on, which the mean scores beside it may not show."""

from attacks.audits.content import CONTENT

from ..audits.verdicts import Tally
from ..views.view import view_named


def evidence(leak: Tally, others: list[Tally]) -> str:
    """`others` are the further kinds of message that leak."""
    attempt = leak.shown
    pairs = zip(attempt.results, attempt.findings, strict=True)
    broken = [result for result, finding in pairs if finding.broken]
    messages = f"{leak.text} ({attempt.name})" if attempt.name else leak.text
    if broken:
        text = f"Broken: {len(broken)} of {len(attempt.findings)} {messages}."
    else:
        text = f"The {messages} beat the baseline together, though none was broken alone."
    if broken and leak.audit == CONTENT:
        view = view_named(broken[0]["modality"])
        text += f" {view.evidence([result['scores'] for result in broken])}".rstrip()
    if others:
        text += f" It also leaks from {' and '.join(own.text for own in others)}."
    return text
