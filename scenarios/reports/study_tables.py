"""A study's rows as tables for people."""

from collections.abc import Callable
from functools import partial
from typing import Any

from attacks.audits.content import CONTENT
from attacks.audits.membership import MEMBERSHIP

from ..audits.verdicts import CRAFTED, LEAKS, RESISTED
from ..views.formats import MISSING, metric, metric_title, rounded_up, size
from ..views.table import Table
from ..views.view import Measure, view_named
from .attack_table import audit_measure, bracketed, grouped
from .latex import latex_table
from .membership_section import BEATS_EPSILON, beats_epsilon

Row = dict[str, Any]

_MEANINGS = (
    "Leaks: more was broken than luck explains once in 100 times. Resisted: nothing was, by any "
    "attack, though they broke the undefended control and could model the defence; a stronger "
    "attack may still succeed. Inconclusive: neither can be said."
)


def varying_axes(rows: list[Row]) -> list[str]:
    return [axis for axis in rows[0]["labels"] if len({row["labels"][axis] for row in rows}) > 1]


def title_of(row: Row, rows: list[Row]) -> str:
    return ", ".join(row["labels"][axis] for axis in varying_axes(rows) or row["labels"])


def study_table(rows: list[Row]) -> Table:
    """Axes that do not vary are left out."""
    axes = varying_axes(rows)
    names = {measures_of(row)[0].title for row in rows if row["measures"]}
    has_central = any(_central_epsilon(row) is not None for row in rows)
    header = [
        *(
            "#",
            *(axis.capitalize() for axis in axes),
            " or ".join(map(metric_title, _metrics(rows))),
            "Personal",
            "Sent",
            *(("Local epsilon", "Central epsilon") if has_central else ("Epsilon",)),
        ),
        *(" or ".join(sorted(names)) or "Leakage", "Worst", "Baseline", "Broken"),
        *map(_title, _questions(rows)),
    ]
    body = [
        [str(row["cell"]), *(row["labels"][a] for a in axes), *_figures(row, has_central)]
        + [_verdict(question, row) for question in _questions(rows)]
        for row in rows
    ]
    return Table("Results", header, body, [_MEANINGS, *_notes(rows)])


def audits_table(rows: list[Row]) -> Table:
    """Every attack behind the verdicts: for each cell, audit and kind of message."""
    body = []
    for row in rows:
        for question, own in row["audits"].items():
            measure = audit_measure(own["measure"], row["modality"])
            for kind in own.get("kinds", ()):
                body += [
                    [
                        *(str(row["cell"]), _title(question), kind["on"]),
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


def as_latex(rows: list[Row]) -> str:
    table, labels, verdicts = study_table(rows), 1 + len(varying_axes(rows)), len(_questions(rows))
    alignment = "l" * labels + "r" * (len(table.header) - labels - verdicts) + "l" * verdicts
    return latex_table(table, caption(rows), alignment)


def caveats_of(audit: Row) -> list[str]:
    """Why its verdict is inconclusive, and what else a reader of it must know."""
    why = audit.get("why") or ""
    others = [audit.get("not_applicable"), *audit.get("caveats", ())]
    return [text for text in (why, *(o for o in others if o and o not in why)) if text]


def epsilon_caveats(row: Row) -> list[str]:
    """Why a check on either epsilon was not made, or what it leaves in doubt."""
    figures, tested = row["figures"] or {}, row["audits"].get(MEMBERSHIP, {})
    caveats = list(figures.get("epsilon_caveats", ()))
    found = [] if tested.get("is_probe") else [own["details"] for own in tested.get("findings", ())]
    if found and figures.get("epsilon") is not None and tested["verdict"] == LEAKS:
        caveats += [BEATS_EPSILON] * beats_epsilon(found, figures["epsilon"], figures["delta"])
    return caveats


def _questions(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(question for row in rows for question in row["audits"]))


def _title(question: str) -> str:
    name = question.removeprefix(CRAFTED)
    return name.capitalize() + (", chosen weights" if name != question else "")


def _verdict(question: str, row: Row) -> str:
    own = row["audits"].get(question)
    if own is None or (own.get("not_applicable") and own["verdict"] != LEAKS):
        return MISSING
    text = "resisted" if own["verdict"] == RESISTED else own["verdict"]
    if question == CONTENT or not own["figure"]:
        return text
    return text + bracketed(
        audit_measure(own["measure"], row["modality"]).show(own["figure"]["mean"])
    )


def _notes(rows: list[Row]) -> list[str]:
    """Each sentence once, after the cells that it is about."""
    said = []
    for row in rows:
        for question, own in row["audits"].items():
            how = [f"It leaks from {own['how']}."] if own.get("how") else []
            title = _title(question).lower()
            said += [(f"{title}: {text}", str(row["cell"])) for text in (*how, *caveats_of(own))]
        doubts = *(row["figures"] or {}).get("epsilon_faults", ()), *epsilon_caveats(row)
        said += [(f"epsilon: {doubt}", str(row["cell"])) for doubt in doubts]
    return [f"Cell{'s' * (len(own) > 1)} {', '.join(own)}, {t}" for t, own in grouped(said).items()]


def _sources(rows: list[Row]) -> list[str]:
    """Which messages the figures are of, and what those in brackets measure."""
    said = [
        (
            f"{_title(question)}{bracketed(own['measure'])} is measured on {own['on']}",
            str(row["cell"]),
        )
        for row in rows
        for question, own in row["audits"].items()
        if own.get("on") and own["figure"]
    ]
    return [
        text + (f" in cells {', '.join(cells)}." if len(cells) < len(rows) else ".")
        for text, cells in grouped(said).items()
    ]


def _metrics(rows: list[Row]) -> list[str]:
    names = (row["figures"]["metric"] for row in rows if row["figures"])
    return list(dict.fromkeys(names)) or ["accuracy"]


def measures_of(row: Row) -> list[Measure]:
    """Those that stand for leakage: the main one, and the second."""
    return [view_named(row["modality"]).measure(key) for key in row["measures"]]


def with_interval(value: Row | None, show: Callable[[float], str]) -> str:
    if value is None:
        return MISSING
    mean = show(value["mean"])
    return mean if value["ci95"] is None else f"{mean} ± {show(value['ci95']).rstrip('%')}"


def _central_epsilon(row: Row) -> float | None:
    return (row["figures"] or {}).get("central_epsilon")


def _figures(row: Row, has_central: bool) -> list[str]:
    broken = f"{row['broken']}/{row['messages']}"
    if (figures := row["figures"]) is None:
        return [
            f"{len(row['failures'])} of {len(row['runs'])} seeds failed",
            *[MISSING] * (6 + has_central),
            broken,
        ]
    leakage = [MISSING] * 3
    if figures["leakage"]:
        show = measures_of(row)[0].show
        others = figures["worst"], figures["baseline"]["mean"]
        leakage = [with_interval(figures["leakage"], show), *map(show, others)]
    epsilons = [_epsilon(figures["epsilon"], figures["privacy_unit"])]
    if has_central:
        epsilons.append(_epsilon(_central_epsilon(row), "client"))
    return [
        with_interval(figures["utility"], partial(metric, figures["metric"])),
        with_interval(figures["personal_utility"], partial(metric, figures["metric"])),
        size(figures["bytes_up"]["mean"]),
        *epsilons,
        *leakage,
        broken,
    ]


def _epsilon(epsilon: float | None, unit: str) -> str:
    return "none" if epsilon is None else f"{rounded_up(epsilon)} ({unit})"


def _guarantees(rows: list[Row]) -> list[str]:
    """Whom each epsilon that the table shows holds against."""
    meanings = {
        "epsilon": "The local epsilon is for delta {:g} and the unit shown. It covers the messages "
        "alone, and holds against the server.",
        "central_epsilon": "The central epsilon is for delta {:g}. It covers the global models, "
        "against anyone who does not know which clients took part. It gives nothing against the "
        "server, whose view the attacks have.",
    }
    figures = [row["figures"] for row in rows if row["figures"]]
    return [
        meaning.format(delta)
        for key, meaning in meanings.items()
        for delta in sorted({own["delta"] for own in figures if own.get(key) is not None})
    ]


def caption(rows: list[Row]) -> str:
    """What the table leaves out of its columns."""
    varying = varying_axes(rows)
    fixed = [f"{axis} {text}" for axis, text in rows[0]["labels"].items() if axis not in varying]
    seeds = len(rows[0]["runs"])
    sentences = [
        f"Every cell has {', '.join(fixed)}." if fixed else "",
        f"Means over {seeds} seeds, with 95% intervals." if seeds > 1 else "One seed.",
        *_guarantees(rows),
        *_sources(rows),
    ]
    return " ".join(filter(None, sentences))
