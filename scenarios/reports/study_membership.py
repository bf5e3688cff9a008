"""The membership tests of a study's cells, side by side."""

from dataclasses import replace

from attacks import Finding
from attacks.audits.membership import MEMBERSHIP

from ..audits.verdicts import LEAKS
from ..views.table import Table
from .membership_section import BEATS_EPSILON, beats_epsilon, membership_table
from .study_columns import Row, title_of, varying_axes


def membership_groups(rows: list[Row]) -> dict[str, list[Finding]]:
    """By the title of each cell that has any."""
    axes = varying_axes(rows) or ["dataset"]
    return {title_of(row, axes): own for row in rows if (own := findings_of(row))}


def study_membership_table(rows: list[Row]) -> Table:
    """With the most that a cell's local epsilon allows, below each cell that it covers."""
    table, body = membership_table(groups := membership_groups(rows), None, None), []
    for row, name in zip(filter(findings_of, rows), groups, strict=True):
        figures = {} if row["audits"][MEMBERSHIP]["is_probe"] else row["figures"]
        own = membership_table({name: groups[name]}, figures.get("epsilon"), figures.get("delta"))
        body += [line for line in own.rows if line != table.rows[-1]]
    return replace(table, rows=body and [*body, table.rows[-1]])


def epsilon_caveats(row: Row) -> list[str]:
    """Why a check on either epsilon was not made, or what it leaves in doubt."""
    figures, tested = row["figures"] or {}, row["audits"].get(MEMBERSHIP, {})
    caveats = list(figures.get("epsilon_caveats", ()))
    found = [] if tested.get("is_probe") else [own["details"] for own in tested.get("findings", ())]
    if found and figures.get("epsilon") is not None and tested["verdict"] == LEAKS:
        caveats += [BEATS_EPSILON] * beats_epsilon(found, figures["epsilon"], figures["delta"])
    return caveats


def epsilon_doubts(row: Row) -> list[str]:
    return [*(row["figures"] or {}).get("epsilon_faults", ()), *epsilon_caveats(row)]


def findings_of(row: Row) -> list[Finding]:
    stored = row["audits"].get(MEMBERSHIP, {}).get("findings", ()) if row["figures"] else ()
    return [Finding(**own) for own in stored]
