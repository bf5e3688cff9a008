"""A study's rows as a table for people, as CSV and as LaTeX. Users' names stay text in each."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from attacks.audits.content import CONTENT

from ..views.formats import MISSING, metric, metric_title, number, rounded_up, size
from ..views.table import Table
from ..views.view import Measure, view_named

Row = dict[str, Any]

_INTERVALS = (
    *("accuracy", "personal_accuracy", "bytes_up"),
    *("leakage", "baseline", "second", "second_baseline"),
)
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_SYMBOLS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)),
    **{"ϵ": "epsilon", "±": "pm", "≤": "leq", "≥": "geq", "≈": "approx", "∞": "infty"},
}
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    '"': r"\texttt{\char34}",
    # pdfLaTeX stops at these unless they are spelled as mathematics.
    **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
}


def varying_axes(rows: list[Row]) -> list[str]:
    return [axis for axis in rows[0]["labels"] if len({row["labels"][axis] for row in rows}) > 1]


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
        *(" or ".join(sorted(names)) or "Leakage", "Worst", "Baseline", "Broken", "Verdict"),
    ]
    body = [
        [str(row["cell"]), *(row["labels"][a] for a in axes), *_figures(row, has_central)]
        for row in rows
    ]
    return Table("Results", header, body)


def audits_table(rows: list[Row]) -> Table:
    """The audits beside the content's, which has the main table."""
    body, notes = [], []
    for row in rows:
        for name, own in _other_audits(row).items():
            figure, baseline = (with_interval(own[key], number) for key in ("figure", "baseline"))
            broken = f"{own['broken']}/{own['messages']}"
            body.append(
                [str(row["cell"]), name, own["measure"], figure, baseline, broken, own["verdict"]]
            )
            notes.append((f"{name}: {own['why']}" if own["why"] else None, row["cell"]))
    header = ["#", "Audit", "Measure", "Figure", "Baseline", "Broken", "Verdict"]
    return Table("Other audits", header, body, _by_cells(notes))


def _other_audits(row: Row) -> dict[str, Row]:
    return {name: own for name, own in row.get("audits", {}).items() if name != CONTENT}


def _by_cells(notes: list[tuple[str | None, int]]) -> list[str]:
    """Each sentence once, after the cells that it is about."""
    cells: dict[str, list[str]] = {}
    for sentence, cell in notes:
        if sentence:
            cells.setdefault(sentence, []).append(str(cell))
    return [f"Cell{'s' * (len(own) > 1)} {', '.join(own)}, {text}" for text, own in cells.items()]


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
    ending = [f"{row['broken']}/{row['messages']}", row["verdict"]]
    if (figures := row["figures"]) is None:
        return [
            f"{len(row['failures'])} of {len(row['runs'])} seeds failed",
            *[MISSING] * (6 + has_central),
            *ending,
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
        *ending,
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
        *_by_cells([(f"{CONTENT}: {text}", row["cell"]) for row in rows for text in _caveats(row)]),
    ]
    return " ".join(filter(None, sentences))


def _caveats(row: Row) -> list[str]:
    return list(filter(None, [row.get("not_applicable"), *row.get("caveats", ())]))


def as_csv(rows: list[Row]) -> str:
    lines = [_flat(row) for row in rows]
    columns = list(dict.fromkeys(key for line in lines for key in line))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: _no_formula(value) for key, value in line.items()} for line in lines)
    return buffer.getvalue()


def _flat(row: Row) -> Row:
    figures, measures = row["figures"] or {}, row["measures"] or [None, None]
    line = {"cell": row["cell"], **row["labels"], "control": row["control"]}
    line |= {
        "verdict": row["verdict"],
        "leakage_measure": measures[0],
        "second_measure": measures[1],
    }
    for key in _INTERVALS:
        line |= _interval_columns(key, figures.get(key))
    line |= {key: figures.get(key) for key in ("worst", "epsilon", "delta", "privacy_unit")}
    line |= {
        **{key: row[key] for key in ("messages", "broken", "replies_left_out")},
        "seeds": len(row["runs"]),
        "failures": " ".join(f"Seed {seed}: {why}" for seed, why in row["failures"].items()),
        "threat_model": " ".join(row["threat_model"]),
        "caveats": " ".join(_caveats(row)),
        "metric": figures.get("metric"),
        "central_epsilon": _central_epsilon(row),
    }
    if (name := figures.get("metric", "accuracy")) != "accuracy":
        name = f"task_{name}" if name in line else name
        line |= _interval_columns(name, figures["utility"])
        line |= _interval_columns(f"personal_{name}", figures["personal_utility"])
    for name, own in _other_audits(row).items():
        line |= {f"{name}_verdict": own["verdict"], f"{name}_why": own["why"]}
        for key in ("figure", "baseline"):
            line |= _interval_columns(f"{name}_{key}", own[key])
    return line


def _interval_columns(name: str, value: Row | None) -> Row:
    return {name: (value or {}).get("mean"), f"{name}_ci95": (value or {}).get("ci95")}


def _no_formula(value: Any) -> Any:
    """A spreadsheet runs a cell that starts with one of these, unless an apostrophe leads."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value


def as_latex(rows: list[Row]) -> str:
    table = study_table(rows)
    labels = 1 + len(varying_axes(rows))

    def line(cells: list[str]) -> str:
        return " & ".join(map(_latex, cells)) + r" \\"

    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            rf"\caption{{{_latex(caption(rows))}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(table.header) - labels - 1)}l}}",
            *(r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"),
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    )


def _latex(text: str) -> str:
    spaced = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    return "".join(_LATEX.get(character, character) for character in spaced)
