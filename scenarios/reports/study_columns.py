"""The columns that a study's tables are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from attacks.audits.content import CONTENT

from ..audits.verdicts import CRAFTED, LEAKS, RESISTED
from ..views.formats import MISSING, metric, metric_title, rounded_up, size
from ..views.view import Measure, view_named

Row = dict[str, Any]


@dataclass(frozen=True)
class Column:
    """A title, and a text for each of a study's rows. `notes` has sentences on each text."""

    title: str
    cells: list[str]
    is_text: bool = False
    notes: list[list[str]] | None = None


def varying_axes(rows: list[Row]) -> list[str]:
    """But for those that only spell out what another axis chose."""
    implied = {axis for row in rows for axis in row.get("implied", ())}
    varying = [axis for axis in rows[0]["labels"] if len({r["labels"][axis] for r in rows}) > 1]
    needed = [axis for axis in varying if axis not in implied]
    names = {tuple(row["labels"][axis] for axis in needed) for row in rows}
    return needed if len(names) == len(rows) else varying


def title_of(row: Row, axes: list[str]) -> str:
    """Its labels on those axes. One that means nothing alone, as 0.1, follows its setting."""
    parts = []
    for axis in axes or row["labels"]:
        label = row["labels"][axis]
        is_bare = label in ("true", "false") or not any(map(str.isalpha, label))
        is_bare = is_bare or (label == "none" and "." in axis)
        parts.append(f"{axis_title(axis.rpartition('.')[2]).lower()} {label}" if is_bare else label)
    return ", ".join(parts)


def axis_title(axis: str) -> str:
    return axis.replace(".", " ").replace("_", " ").capitalize()


def label_columns(rows: list[Row]) -> list[Column]:
    return [
        Column(axis_title(axis), [row["labels"][axis] for row in rows], is_text=True)
        for axis in varying_axes(rows)
    ]


def cost_columns(rows: list[Row]) -> list[Column]:
    """The task's metric, the bytes, and each of the others that some cell has."""

    def score(key: str, row: Row) -> str:
        return with_interval(row["figures"][key], partial(metric, row["figures"]["metric"]))

    def local(row: Row) -> str:
        return _epsilon(row["figures"]["epsilon"], row["figures"]["privacy_unit"])

    def central(row: Row) -> str:
        return _epsilon(row["figures"].get("central_epsilon"), "client")

    names = dict.fromkeys(row["figures"]["metric"] for row in rows if row["figures"])
    main = [
        score("utility", row)
        if row["figures"]
        else f"{len(row['failures'])} of {len(row['runs'])} seeds failed"
        for row in rows
    ]
    columns = [Column(" or ".join(map(metric_title, names or ["accuracy"])), main)]
    if _has(rows, "personal_utility"):
        columns.append(_column("Personal", rows, "metric", partial(score, "personal_utility")))
    columns.append(
        _column("Sent", rows, "metric", lambda r: size(r["figures"]["bytes_up"]["mean"]))
    )
    if _has(rows, "central_epsilon"):
        columns.append(_column("Local epsilon", rows, "metric", local))
        columns.append(_column("Central epsilon", rows, "metric", central))
    elif _has(rows, "epsilon"):
        columns.append(_column("Epsilon", rows, "metric", local))
    return columns


def content_columns(rows: list[Row]) -> list[Column]:
    """The scores of the reconstructions. There are none if the study has no audit."""
    if not questions(rows):
        return []
    places = {"leakage": 0, "second": 1, "lpips": 2}
    keys = [key for key in places if _has(rows, key)]

    def measure(key: str, row: Row) -> Measure:
        return view_named(row["modality"]).measure([*row["measures"], "lpips"][places[key]])

    def mean(key: str, row: Row) -> str:
        return with_interval(row["figures"][key], measure(key, row).show)

    def worst(row: Row) -> str:
        return measure("leakage", row).show(row["figures"]["worst"])

    def baselines(row: Row) -> str:
        stored = {"leakage": "baseline", "second": "second_baseline", "lpips": "baseline_lpips"}
        values = {key: row["figures"].get(stored[key]) for key in keys}
        return " / ".join(
            measure(k, row).show(v["mean"]) if v else MISSING for k, v in values.items()
        )

    columns = []
    for key in keys:
        titles = {measure(key, row).title for row in rows if _has([row], key)}
        columns.append(_column(" or ".join(sorted(titles)), rows, key, partial(mean, key)))
    if keys:
        columns.append(_column("Baseline", rows, "leakage", baselines))
        columns.append(_column("Worst", rows, "leakage", worst))
    return [*columns, Column("Broken", [f"{row['broken']}/{row['messages']}" for row in rows])]


def questions(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(question for row in rows for question in row["audits"]))


def question_title(question: str) -> str:
    name = question.removeprefix(CRAFTED)
    return name.capitalize() + (", chosen weights" if name != question else "")


def verdict_of(question: str, row: Row) -> str:
    own = row["audits"].get(question)
    if own is None or (own.get("not_applicable") and own["verdict"] != LEAKS):
        return MISSING
    return "resisted" if own["verdict"] == RESISTED else own["verdict"]


def remarks(question: str, row: Row) -> list[str]:
    """What shows a leak, or why none could be ruled out."""
    own = row["audits"].get(question, {})
    evidence = own.get("evidence")
    if evidence is None and question == CONTENT and own.get("verdict") == LEAKS:
        evidence = f"{row['broken']} of {row['messages']} messages were broken."  # An older study.
    return [*filter(None, [evidence]), *caveats_of(own)]


def caveats_of(audit: Row) -> list[str]:
    """Why its verdict is inconclusive, and what else a reader of it must know."""
    why = audit.get("why") or ""
    others = [audit.get("not_applicable"), *audit.get("caveats", ())]
    return [text for text in (why, *(o for o in others if o and not _says(why, o))) if text]


def measures_of(row: Row) -> list[Measure]:
    """Those that stand for leakage: the main one, and the second."""
    return [view_named(row["modality"]).measure(key) for key in row["measures"]]


def with_interval(value: Row | None, show: Callable[[float], str]) -> str:
    if value is None:
        return MISSING
    mean = show(value["mean"])
    return mean if value["ci95"] is None else f"{mean} ± {show(value['ci95']).rstrip('%')}"


def _says(text: str, sentences: str) -> bool:
    return all(sentence in text for sentence in sentences.split(". "))


def _has(rows: list[Row], key: str) -> bool:
    return any((row["figures"] or {}).get(key) is not None for row in rows)


def _column(title: str, rows: list[Row], needs: str, show: Callable[[Row], str]) -> Column:
    return Column(title, [show(row) if _has([row], needs) else MISSING for row in rows])


def _epsilon(epsilon: float | None, unit: str) -> str:
    return "none" if epsilon is None else f"{rounded_up(epsilon)} ({unit})"
