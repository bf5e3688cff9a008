"""A study's rows as tables for people."""

from attacks.audits.content import CONTENT

from ..views.formats import MISSING
from ..views.table import Table
from .attack_table import audit_measure, bracketed, grouped
from .study_captions import MEANINGS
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
from .study_membership import epsilon_doubts


def study_table(rows: list[Row]) -> Table:
    """Axes that do not vary are left out."""
    asked = questions(rows)
    columns = [
        Column("#", [str(row["cell"]) for row in rows]),
        *(*label_columns(rows), *cost_columns(rows), *content_columns(rows)),
        *(Column(question_title(own), [_verdict(own, row) for row in rows]) for own in asked),
    ]
    body = [list(cells) for cells in zip(*(column.cells for column in columns), strict=True)]
    notes = [MEANINGS, *_notes(rows)] if asked else []
    return Table("Results", [column.title for column in columns], body, notes)


def audits_table(rows: list[Row]) -> Table:
    """Every attack behind the verdicts: for each cell, audit and kind of message."""
    body = []
    for row in rows:
        for question, own in row["audits"].items():
            measure = audit_measure(own["measure"], row["modality"])
            for kind in own.get("kinds", ()):
                body += [
                    [
                        *(str(row["cell"]), question_title(question), kind["on"]),
                        *(attack["attack"] or "default", measure.title),
                        *(
                            with_interval(attack[key], measure.show)
                            for key in ("figure", "baseline")
                        ),
                        f"{attack['broken']}/{attack['messages']}",
                        "yes" if attack["leaks"] else "no",
                    ]
                    for attack in kind["attacks"]
                ]
    header = ["#", "Audit", "Messages", "Attack", "Measure", "Figure", "Baseline", "Broken", "Leak"]
    return Table("Every attack", header, body)


def _verdict(question: str, row: Row) -> str:
    text, own = verdict_of(question, row), row["audits"].get(question)
    if text == MISSING or question == CONTENT or not own["figure"]:
        return text
    show = audit_measure(own["measure"], row["modality"]).show
    return text + bracketed(show(own["figure"]["mean"]))


def _notes(rows: list[Row]) -> list[str]:
    """Each sentence once, after the cells that it is about."""
    said = []
    for row in rows:
        for question in row["audits"]:
            title = question_title(question).lower()
            said += [(f"{title}: {text}", str(row["cell"])) for text in remarks(question, row)]
        said += [(f"epsilon: {doubt}", str(row["cell"])) for doubt in epsilon_doubts(row)]
    return [f"Cell{'s' * (len(own) > 1)} {', '.join(own)}, {t}" for t, own in grouped(said).items()]
