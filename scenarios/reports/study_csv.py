"""A study's rows as CSV, in which users' names stay text."""

import csv
import io
from statistics import fmean
from typing import Any

from attacks.audits.content import CONTENT

from .study_columns import Row, caveats_of
from .study_membership import epsilon_caveats, findings_of

_INTERVALS = (
    *("accuracy", "personal_accuracy", "bytes_up"),
    *("leakage", "baseline", "second", "second_baseline"),
)
_OF_THE_AUDIT = {
    *("control", "verdict", "leakage_measure", "second_measure", "worst", "messages", "broken"),
    *("threat_model", "caveats", "estimated_epsilon", "epsilon_faults", "epsilon_caveats"),
    *("on", "how", "evidence"),
    *(key + end for key in _INTERVALS[3:] for end in ("", "_ci95")),
}


def as_csv(rows: list[Row]) -> str:
    figures = [_flat(row) for row in rows]
    taken = {"cell", *(key for own in figures for key in own)}
    lines = [
        {"cell": row["cell"]}
        | {f"grid.{axis}" if axis in taken else axis: text for axis, text in row["labels"].items()}
        | own
        for row, own in zip(rows, figures, strict=True)
    ]
    columns = list(dict.fromkeys(key for line in lines for key in line))
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow({column: _no_formula(column) for column in columns})  # Users name axes.
    writer.writerows({key: _no_formula(value) for key, value in line.items()} for line in lines)
    return buffer.getvalue()


def _flat(row: Row) -> Row:
    figures, measures = row["figures"] or {}, row.get("measures") or [None, None]
    content = row["audits"].get(CONTENT, {})
    line = {
        "control": row.get("control"),
        "verdict": row.get("verdict"),
        "leakage_measure": measures[0],
        "second_measure": measures[1],
    }
    for key in _INTERVALS:
        line |= _interval_columns(key, figures.get(key))
    line |= {key: figures.get(key) for key in ("worst", "epsilon", "delta", "privacy_unit")}
    line |= {
        **{key: row.get(key) for key in ("messages", "broken", "replies_left_out")},
        "seeds": len(row["runs"]),
        "failures": " ".join(f"Seed {seed}: {why}" for seed, why in row["failures"].items()),
        "threat_model": " ".join(row.get("threat_model", ())),
        "caveats": " ".join(caveats_of(content)),
        "metric": figures.get("metric"),
        "central_epsilon": figures.get("central_epsilon"),
        "estimated_epsilon": figures.get("estimated_epsilon"),
        "epsilon_faults": " ".join(figures.get("epsilon_faults", ())),
        "epsilon_caveats": " ".join(epsilon_caveats(row)),
        **{key: content.get(key) for key in ("on", "how", "evidence")},
    }
    if figures.get("lpips"):
        for key in ("lpips", "baseline_lpips"):
            line |= _interval_columns(key, figures[key])
    if (name := figures.get("metric", "accuracy")) != "accuracy":
        name = f"task_{name}" if name in line else name
        line |= _interval_columns(name, figures["utility"])
        line |= _interval_columns(f"personal_{name}", figures["personal_utility"])
    for name, own in row["audits"].items():
        if name == CONTENT:
            continue
        line |= {f"{name}_{key}": own.get(key) for key in ("verdict", "on", "how", "evidence")}
        line[f"{name}_caveats"] = " ".join(caveats_of(own))
        for key in ("figure", "baseline"):
            line |= _interval_columns(f"{name}_{key}", own[key])
    if tested := findings_of(row):
        line["membership_tpr"] = fmean(finding.details["tpr"] for finding in tested)
    return line if content else {k: v for k, v in line.items() if k not in _OF_THE_AUDIT}


def _interval_columns(name: str, value: Row | None) -> Row:
    return {name: (value or {}).get("mean"), f"{name}_ci95": (value or {}).get("ci95")}


def _no_formula(value: Any) -> Any:
    """A spreadsheet runs a cell that starts with one of these, unless an apostrophe leads."""
    is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_risky else value
