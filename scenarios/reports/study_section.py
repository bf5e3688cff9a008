"""A study's report, and the files beside it."""

import io
import math
import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

from attacks.audits.content import CONTENT
from harness.core.errors import InputError
from harness.core.storage import check_format, read_json, write_atomically

from ..audits.verdicts import INCONCLUSIVE, LEAKS, RESISTED
from ..runs.folder import RunFolder
from ..runs.records import PICTURE, RESULT
from ..views.figures import COLOURS, data_uri, new_axes
from ..views.formats import metric_title
from .attack_section import shown_attack
from .membership_section import roc_figure
from .study_csv import as_csv
from .study_membership import membership_groups, study_membership_table
from .study_tables import (
    Row,
    as_latex,
    audits_table,
    caption,
    caveats_of,
    measures_of,
    study_table,
    title_of,
    with_interval,
)

_MOST_PICTURED = 60
_MOST_CURVES = 18
_ROC = "membership-roc.pdf"
_NEAR_PIXELS = 10
_ONE_ATTACK = "This verdict rests on one attack. Run the study again to put the others to it."
_STYLES = {
    LEAKS: {"color": COLOURS[1], "marker": "o"},
    RESISTED: {"color": COLOURS[0], "marker": "s"},
    INCONCLUSIVE: {"color": "0.45", "marker": "^"},
}


def study_section(run: RunFolder) -> dict[str, Any]:
    """What the page shows. Writes `results.csv`, `table.tex` and `figures/` on the way."""
    file = run.path / "results.json"
    if not file.exists():
        raise InputError(f"The study in {run.path} is unfinished. Run `metamonkey study` again.")
    results = read_json(file)
    check_format(results, file)
    rows = results["cells"]
    for row in rows:
        _upgrade(row)
    write_atomically(run.path / "results.csv", as_csv(rows))
    write_atomically(run.path / "table.tex", as_latex(rows))
    remove_figures(run.path)
    charts = _charts(rows, run.path / "figures")
    if groups := membership_groups(rows[:_MOST_CURVES]):
        figure = roc_figure(groups, None, None)
        write_atomically(run.path / "figures" / _ROC, _pdf(figure))
        charts["Membership: the ROC curve"] = data_uri(figure)
    return {
        "table": study_table(rows),
        "audits": audits_table(rows),
        "caption": caption(rows),
        "membership": study_membership_table(rows),
        "charts": charts,
        "cells": [_cell(run, row, title_of(row, rows)) for row in rows],
    }


def _upgrade(row: Row) -> None:
    """The first studies knew two modalities, one metric, one audit and one attack."""
    row.setdefault("modality", "graph" if "feature_f1" in (row["measures"] or ()) else "images")
    if (figures := row["figures"]) and "metric" not in figures:
        figures["metric"], figures["utility"] = "accuracy", figures["accuracy"]
        figures["personal_utility"] = figures["personal_accuracy"]
    content = {"verdict": row["verdict"], "measure": "", "figure": None}
    row.setdefault("audits", {CONTENT: content})
    for own in row["audits"].values():
        if own["verdict"] != LEAKS and "kinds" not in own:
            own["caveats"] = [*own.get("caveats", ()), _ONE_ATTACK]


def remove_figures(study: Path) -> None:
    for file in (*study.glob("figures/leakage-*.pdf"), *study.glob(f"figures/{_ROC}")):
        file.unlink()


def _charts(rows: list[Row], folder: Path) -> dict[str, str]:
    datasets: dict[str, list[Row]] = {}
    for row in filter(lambda row: row["figures"] and row["figures"]["leakage"], rows):
        datasets.setdefault(row["labels"]["dataset"], []).append(row)
    charts = {}
    for index, (dataset, own) in enumerate(datasets.items(), 1):
        metric = own[0]["figures"]["metric"]
        for cost, name in (("utility", metric), ("bytes_up", "bytes")):
            # A model that diverged has no score to plot.
            if plotted := [row for row in own if row["figures"][cost]]:
                figure = _trade_off(plotted, cost)
                file = f"leakage-{re.sub('[^A-Za-z0-9_]', '-', name)}-{index}.pdf"
                write_atomically(folder / file, _pdf(figure))
                title = f"{dataset}: leakage against {name}. Numbers are the table's."
                charts[title] = data_uri(figure)
    return charts


def _trade_off(rows: list[Row], cost: str) -> Figure:
    metric = rows[0]["figures"]["metric"]
    title = f"{metric_title(metric)} on the test set" if cost == "utility" else "Sent by clients"
    figure, axes = new_axes(title, f"Leakage: {measures_of(rows[0])[0].title}")
    unnamed = set(_STYLES)
    for row in rows:
        x, y, verdict = row["figures"][cost], row["figures"]["leakage"], row["verdict"]
        style: dict[str, Any] = _STYLES[verdict]
        point = x["mean"], y["mean"]
        axes.errorbar(
            *point, y["ci95"], x["ci95"], fmt="none", ecolor=style["color"], alpha=0.3, lw=1
        )
        axes.plot(*point, linestyle="", label=verdict if verdict in unnamed else None, **style)
        unnamed.discard(verdict)
    baseline = sum(row["figures"]["baseline"]["mean"] for row in rows) / len(rows)
    axes.axhline(baseline, color="0.3", linestyle="--", linewidth=1, label="no update")
    if cost == "utility" and metric.endswith("accuracy"):
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    elif cost == "bytes_up":
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())
    axes.margins(0.08)
    _number_points(axes, rows, cost)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=8, columnspacing=1)
    return figure


def _number_points(axes: Axes, rows: list[Row], cost: str) -> None:
    """Points that nearly coincide share one label, so that no number prints over another."""
    axes.autoscale_view()
    groups: dict[tuple[float, float], list[str]] = {}

    def on_screen(point: tuple[float, float]) -> list[float]:
        return axes.transData.transform(point).tolist()

    for row in rows:
        point = row["figures"][cost]["mean"], row["figures"]["leakage"]["mean"]
        near = (own for own in groups if math.dist(on_screen(own), on_screen(point)) < _NEAR_PIXELS)
        groups.setdefault(next(near, point), []).append(str(row["cell"]))
    for point, numbers in groups.items():
        axes.annotate(", ".join(numbers), point, xytext=(4, 4), textcoords="offset points", size=8)


def _pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()


def _cell(run: RunFolder, row: Row, title: str) -> dict[str, Any]:
    examples = {
        f"Round {example['round']}, seed {example['seed']}": _example(run, example)
        for example in (row["examples"] if row["cell"] <= _MOST_PICTURED else ())
    }
    notes = [f"Seed {seed} failed. {why}" for seed, why in row["failures"].items()]
    notes = notes or caveats_of(row["audits"][CONTENT])
    if row["replies_left_out"]:
        notes.append(f"{row['replies_left_out']} faulty replies were left out of their rounds.")
    figures = row["figures"] or {}
    if figures.get("leakage"):
        main, second = measures_of(row)
        rounds = ", ".join(f"{main.show(v)} in round {r}" for r, v in figures["by_round"].items())
        own, baseline = (
            with_interval(figures[k], second.show) for k in ("second", "second_baseline")
        )
        notes.append(
            f"{main.title}: {rounds}. {second.title}: {own}, beside a baseline of {baseline}."
        )
    if figures.get("no_epsilon"):
        notes.append(f"There is no epsilon against the server: {figures['no_epsilon']}")
    return row | {"title": title, "notes": notes, "examples": examples}


def _example(study: RunFolder, example: Row) -> Any:
    """Its stored picture, or else its cards. None if its run has been deleted."""
    run = study.path / "runs" / Path(example["run"]).name
    folder = run / "attacks" / Path(example["folder"]).name
    if (folder / PICTURE).exists():
        return (folder / PICTURE).read_bytes()
    return shown_attack(RunFolder(run), folder)["cards"] if (folder / RESULT).exists() else None
