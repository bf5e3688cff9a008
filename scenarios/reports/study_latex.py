"""A study's rows as tables for a paper: one of costs, one of content, and one of other leaks."""

from dataclasses import replace
from statistics import fmean

from attacks.audits.content import CONTENT
from attacks.audits.membership import MEMBERSHIP
from attacks.membership_inference.roc import FPR

from ..views.formats import MISSING, percent
from ..views.table import Table
from . import study_captions as captions
from .attack_table import audit_measure
from .latex import latex_table
from .study_columns import (
    Column,
    Row,
    content_columns,
    cost_columns,
    label_columns,
    question_title,
    questions,
    remarks,
    verdict_of,
    with_interval,
)
from .study_membership import epsilon_doubts, findings_of

_WIDEST = 100
"""In characters, which an article's line holds when they are shrunk to about 7 points."""
_BETWEEN_COLUMNS = 2
_MOST_ROWS = 24


def as_latex(rows: list[Row]) -> str:
    """Tables that are too wide or too long for a page are continued in further ones."""
    *costs, last = cost_columns(rows)
    costs.append(replace(last, notes=[epsilon_doubts(row) for row in rows]))
    parts: list[tuple[list[Column], list[str], list[str]]] = [
        (costs, ["Utility and cost.", *captions.setup(rows), *captions.guarantees(rows)], [])
    ]
    if asked := questions(rows):
        about = [captions.batches(rows), captions.seeds(rows)]
        content = [*content_columns(rows), _verdicts(CONTENT, rows)]
        said = [
            "Reconstruction.",
            captions.attack(rows),
            *captions.sources(rows, [CONTENT]),
            *about,
        ]
        notes = [f"{captions.SCORES} {captions.MEANINGS}"]
        parts.append((content, said, notes))
        for question in (question for question in asked if question != CONTENT):
            if said := captions.sources(rows, [question]):
                parts.append((_audit_columns(question, rows), [*said, *about], []))
            else:  # Its table would be empty.
                reasons = dict.fromkeys(text for row in rows for text in remarks(question, row))
                notes.append(" ".join([f"{question_title(question)} was not measured.", *reasons]))
    labels = label_columns(rows)
    tables = [
        _table([*labels, *own], " ".join(filter(None, said)), notes, slice(at, at + _MOST_ROWS))
        for columns, said, notes in parts
        for own in _side_by_side(columns, _WIDEST - sum(map(_width, labels)))
        for at in range(0, len(rows), _MOST_ROWS)
    ]
    return "\n".join([r"% Needs \usepackage{booktabs,graphicx}.", *tables])


def _audit_columns(question: str, rows: list[Row]) -> list[Column]:
    audits = [row["audits"].get(question, {}) for row in rows]
    measures = [
        audit_measure(own.get("measure", ""), row["modality"])
        for own, row in zip(audits, rows, strict=True)
    ]
    pairs = list(zip(audits, measures, strict=True))
    title = " or ".join(dict.fromkeys(measure.title for own, measure in pairs if own))
    baselines = [
        m.show(own["baseline"]["mean"]) if own.get("baseline") else MISSING for own, m in pairs
    ]
    columns = [
        Column(title, [with_interval(own.get("figure"), measure.show) for own, measure in pairs]),
        Column("Baseline", baselines),
    ]
    if question == MEMBERSHIP:
        rates = [[finding.details["tpr"] for finding in findings_of(row)] for row in rows]
        shown = [percent(fmean(own) if own else None) for own in rates]
        columns.append(Column(f"TPR at {FPR:.0%} FPR", shown))
    broken = [f"{own['broken']}/{own['messages']}" if own else MISSING for own in audits]
    return [*columns, Column("Broken", broken), _verdicts(question, rows)]


def _verdicts(question: str, rows: list[Row]) -> Column:
    cells = [verdict_of(question, row) for row in rows]
    return Column("Verdict", cells, is_text=True, notes=[remarks(question, row) for row in rows])


def _width(column: Column) -> int:
    return max(map(len, [column.title, *column.cells])) + _BETWEEN_COLUMNS


def _side_by_side(columns: list[Column], room: int) -> list[list[Column]]:
    """Long labels may leave no room, and are then shrunk rather than given a table a column."""
    groups: list[list[Column]] = [[]]
    for column in columns:
        if groups[-1] and sum(map(_width, [*groups[-1], column])) > max(room, _WIDEST // 2):
            groups.append([])
        groups[-1].append(column)
    return groups


def _table(columns: list[Column], caption: str, notes: list[str], part: slice) -> str:
    numbers: dict[str, int] = {}
    marks = {}
    for at, column in enumerate(columns):
        for line, said in enumerate((column.notes or [])[part]):
            marks[line, at] = sorted(numbers.setdefault(text, len(numbers) + 1) for text in said)
    body = [list(cells) for cells in zip(*(own.cells[part] for own in columns), strict=True)]
    table = Table("", [column.title for column in columns], body, notes)
    alignment = "".join("l" if column.is_text else "r" for column in columns)
    return latex_table(table, caption, alignment, marks, list(numbers))
