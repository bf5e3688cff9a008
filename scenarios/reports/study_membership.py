"""The membership tests of a study's cells, side by side."""

from dataclasses import replace

from attacks import Finding
from attacks.audits.membership import MEMBERSHIP

from ..views.table import Table
from .membership_section import membership_table
from .study_tables import Row, title_of


def membership_groups(rows: list[Row]) -> dict[str, list[Finding]]:
    """By the title of each cell that has any."""
    return {
        f"{row['cell']}. {title_of(row, rows)}": own for row in rows if (own := findings_of(row))
    }


def study_membership_table(rows: list[Row]) -> Table:
    """With the most that a cell's local epsilon allows, below each cell that it covers."""
    table, body = membership_table(groups := membership_groups(rows), None, None), []
    for row, name in zip(filter(findings_of, rows), groups, strict=True):
        figures = {} if row["audits"][MEMBERSHIP]["is_probe"] else row["figures"]
        own = membership_table({name: groups[name]}, figures.get("epsilon"), figures.get("delta"))
        body += [line for line in own.rows if line != table.rows[-1]]
    return replace(table, rows=body and [*body, table.rows[-1]])


def findings_of(row: Row) -> list[Finding]:
    stored = row["audits"].get(MEMBERSHIP, {}).get("findings", ()) if row["figures"] else ()
    return [Finding(**own) for own in stored]
