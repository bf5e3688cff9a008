"""What opens the report of an audited run, and what `metamonkey audit` prints."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from attacks.audits.membership import MEMBERSHIP

from ..audits.epsilon import stored_check
from ..audits.verdicts import tallies
from ..runs.folder import RunFolder
from ..runs.records import read_record
from ..views.figures import data_uri
from .attack_table import audit_table
from .membership_section import membership_table, roc_figure
from .opening import opening


def has_been_audited(run: RunFolder) -> bool:
    return bool(run.attacks()) or stored_check(run) is not None


def verdict_section(run: RunFolder) -> dict[str, Any]:
    """Over every attack that the run holds."""
    results = [read_record(folder)[0] for folder in run.attacks()]
    section: dict[str, Any] = {
        "opening": opening(run, results),
        "tables": [audit_table(results)],
        "charts": {},
    }
    tested = [own for own in tallies(MEMBERSHIP, results) if own.attempts]
    if groups := {own.text: own.shown.findings for own in tested}:
        last = run.rounds()[-1] if run.kind == "federation" and run.rounds() else {}
        guarantee = last.get("epsilon"), last.get("delta")
        table = membership_table(groups, *guarantee)
        notes = [*table.notes, *_scope_of_epsilon(last, any(own.kind.probe for own in tested))]
        section["tables"].append(replace(table, notes=notes))
        section["charts"] = {"Membership: the ROC curve": data_uri(roc_figure(groups, *guarantee))}
    return section


def _scope_of_epsilon(last_round: dict[str, Any], has_probes: bool) -> Iterator[str]:
    if last_round.get("epsilon") is not None and has_probes:
        yield "The epsilon covers the messages that arrived, and no side message."
    if "central_epsilon" in last_round:
        yield "The central epsilon does not limit these, which the server reads before its noise."
