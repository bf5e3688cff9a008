"""What opens the report of an audited run, and what `metamonkey audit` prints."""

from typing import Any

from ..audits.epsilon import stored_check
from ..runs.folder import RunFolder
from ..runs.records import read_record
from .attack_table import audit_table
from .opening import opening


def has_been_audited(run: RunFolder) -> bool:
    return bool(run.attacks()) or stored_check(run) is not None


def verdict_section(run: RunFolder) -> dict[str, Any]:
    """Over every attack that the run holds."""
    results = [read_record(folder)[0] for folder in run.attacks()]
    return {"opening": opening(run, results), "tables": [audit_table(results)], "charts": {}}
