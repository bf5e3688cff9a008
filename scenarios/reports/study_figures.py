"""A study's figures: leakage against utility, against bytes and against the client's size."""

import io
import itertools
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import (
    EngFormatter,
    Formatter,
    LogLocator,
    NullFormatter,
    PercentFormatter,
    StrMethodFormatter,
)

from attacks.audits.content import CONTENT
from attacks.audits.membership import MEMBERSHIP
from harness.core.storage import write_atomically

from ..audits.verdicts import INCONCLUSIVE, LEAKS, RESISTED
from ..views.figures import COLOURS, data_uri, new_panels
from ..views.formats import metric_title
from .attack_table import audit_measure
from .membership_section import roc_figure
from .point_names import name_points
from .study_columns import Row, question_title, title_of, varying_axes
from .study_membership import membership_groups

_ROC = "membership-roc.pdf"
_MOST_CURVES = 18
_MOST_TICKS = 6
_MOST_NAMED = 30
"""More points than this carry the numbers of their rows, since no names would fit."""
_SIZE_AXES = ("max_examples", "clients", "capture.probes")
_NO_UPDATE: dict[str, Any] = {"color": "0.3", "linestyle": "--", "linewidth": 1}
_STYLES: dict[str, dict[str, Any]] = {
    LEAKS: {"color": COLOURS[1], "marker": "o"},
    RESISTED: {"color": COLOURS[0], "marker": "s"},
    INCONCLUSIVE: {"color": "0.45", "marker": "^"},
}


def remove_figures(study: Path) -> None:
    for file in (*study.glob("figures/leakage-*.pdf"), *study.glob(f"figures/{_ROC}")):
        file.unlink()


def write_figures(rows: list[Row], study: Path) -> dict[str, str]:
    """Write each as a PDF, and return each as a picture for the page, by its title."""
    remove_figures(study)
    datasets: dict[str, list[Row]] = {}
    for row in filter(lambda row: row["figures"] and _panels([row]), rows):
        datasets.setdefault(row["labels"]["dataset"], []).append(row)
    charts = {}

    def keep(figure: Figure, file: str, title: str) -> None:
        write_atomically(study / "figures" / file, _pdf(figure))
        charts[title] = data_uri(figure)

    for index, (dataset, own) in enumerate(datasets.items(), 1):
        axes = [axis for axis in varying_axes(rows) if axis != "dataset"] or ["dataset"]
        drawn = [
            (own[0]["figures"]["metric"], _trade_off(own, "utility", axes)),
            ("bytes", _trade_off(own, "bytes_up", axes)),
            ("size", _by_size(own, axes)),
        ]
        for name, figure in drawn:
            if figure is not None:
                file = f"leakage-{re.sub('[^A-Za-z0-9_]', '-', name)}-{index}.pdf"
                keep(figure, file, f"{dataset}: leakage against {name}")
    if groups := membership_groups(rows[:_MOST_CURVES]):
        keep(roc_figure(groups, None, None), _ROC, "Membership: the ROC curve")
    return charts


def _panels(rows: list[Row]) -> list[str]:
    """The audits to draw, of those that some row has a figure for."""
    return [
        question
        for question in (CONTENT, MEMBERSHIP)
        if any(row["audits"].get(question, {}).get("figure") for row in rows)
    ]


def _new_figure(x_label: str, asked: list[str], rows: list[Row]) -> tuple[Figure, list[Axes]]:
    titles = []
    for question in asked:
        row = next(row for row in rows if row["audits"].get(question, {}).get("figure"))
        measure = audit_measure(row["audits"][question]["measure"], row["modality"]).title
        name = question_title(question)
        titles.append(measure if measure.startswith(name) else f"{name}: {measure}")
    return new_panels(x_label, titles)


def _trade_off(rows: list[Row], cost: str, named_by: list[str]) -> Figure | None:
    # A model that diverged has no score to plot.
    if not (rows := [row for row in rows if row["figures"][cost]]):
        return None
    metric, asked = rows[0]["figures"]["metric"], _panels(rows)
    title = f"{metric_title(metric)} on the test set" if cost == "utility" else "Sent by clients"
    figure, panels = _new_figure(title, asked, rows)
    if 12 < len(rows) <= _MOST_NAMED:
        figure.set_size_inches(figure.get_size_inches() * (len(rows) / 12) ** 0.5)
    names, verdicts = [], set()
    for question, axes in zip(asked, panels, strict=True):
        named, baselines = [], []
        for row in (row for row in rows if row["audits"].get(question, {}).get("figure")):
            own = row["audits"][question]
            x, y, style = row["figures"][cost], own["figure"], _STYLES[own["verdict"]]
            point = x["mean"], y["mean"]
            axes.plot(*point, linestyle="", markersize=5, zorder=3, **style)
            name = title_of(row, named_by) if len(rows) <= _MOST_NAMED else str(row["cell"])
            named.append((name, point))
            baselines.append(own["baseline"]["mean"])
            verdicts.add(own["verdict"])
        axes.axhline(fmean(baselines), **_NO_UPDATE)
        _scale_leakage(axes, [y for _, (_, y) in named] + baselines)
        if cost == "utility" and metric.endswith("accuracy"):
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        elif cost == "bytes_up":
            axes.set_xscale("log")
            _log_ticks(axes.xaxis, EngFormatter("B"), [x for _, (x, _) in named])
        axes.margins(0.12)
        _draw_intervals(axes, rows, question, cost)
        names.append(named)
    keys = [Line2D([], [], linestyle="", label=v, **_STYLES[v]) for v in _STYLES if v in verdicts]
    keys.append(Line2D([], [], label="attacker with no update", **_NO_UPDATE))
    figure.legend(
        handles=keys,
        loc="outside upper center",
        ncols=4,
        frameon=False,
        fontsize=8,
        columnspacing=1,
    )
    for axes, named in zip(panels, names, strict=True):
        name_points(figure, axes, named)
    return figure


def _draw_intervals(axes: Axes, rows: list[Row], question: str, cost: str) -> None:
    """They may run off the figure, since one over few seeds would squeeze the points together."""
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    for row in rows:
        if y := row["audits"].get(question, {}).get("figure"):
            x, colour = row["figures"][cost], _STYLES[row["audits"][question]["verdict"]]["color"]
            axes.errorbar(
                x["mean"], y["mean"], y["ci95"], x["ci95"], "none", ecolor=colour, alpha=0.25, lw=1
            )


def _by_size(rows: list[Row], named_by: list[str]) -> Figure | None:
    """A line for each cell over its kinds of message, or over the cells of an axis of sizes."""
    others = [axis for axis in named_by if axis not in _SIZE_AXES] or ["dataset"]
    lines: dict[str, dict[str, list[tuple[float, float, float, bool]]]] = {}
    for question, row in itertools.product(_panels(rows), rows):
        for kind in row["audits"].get(question, {}).get("kinds", ()):
            if kind.get("examples") and (first := kind["attacks"][0])["figure"]:
                means = first["figure"]["mean"], first["baseline"]["mean"]
                point = kind["examples"], *means, kind["verdict"] == LEAKS
                lines.setdefault(question, {}).setdefault(title_of(row, others), []).append(point)
    asked = [
        question
        for question, own in lines.items()
        if len({round(point[0]) for line in own.values() for point in line}) > 1
    ]
    if not asked:
        return None
    figure, panels = _new_figure("Examples that the client trained on", asked, rows)
    names = list(dict.fromkeys(name for question in asked for name in lines[question]))
    styles: dict[str, dict[str, Any]] = {
        name: {
            "color": COLOURS[at % len(COLOURS)],
            "linestyle": ("-", ":", "-.")[at // len(COLOURS)],
            "marker": "os^Dv<>Ph"[at % 9],
            "markersize": 5,
        }
        for at, name in enumerate(names[:_MOST_CURVES])
    }
    for question, axes in zip(asked, panels, strict=True):
        drawn = {name: sorted(line) for name, line in lines[question].items() if name in styles}
        for name, line in drawn.items():
            unmarked: dict[str, Any] = {**styles[name], "marker": ""}
            axes.plot(*list(zip(*line, strict=True))[:2], lw=1, **unmarked)
            for size, leakage, _, leaks in line:
                axes.plot(size, leakage, mfc=None if leaks else "white", zorder=3, **styles[name])
        points = [point for line in lines[question].values() for point in line]
        axes.axhline(fmean(point[2] for point in points), **_NO_UPDATE)
        _scale_leakage(axes, [value for point in points for value in point[1:3]])
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, StrMethodFormatter("{x:,g}"), [point[0] for point in points])
        # Sizes within a tenth of a decade of each other share a tick.
        sizes = {round(10 * math.log10(point[0])): round(point[0]) for point in points}
        if len(sizes) <= _MOST_TICKS:
            axes.set_xticks(sorted(sizes.values()))
    keys = [Line2D([], [], label=n.replace("$", r"\$"), lw=1, **own) for n, own in styles.items()]
    keys.append(Line2D([], [], label="no update", **_NO_UPDATE))
    keys.append(Line2D([], [], ls="", marker="o", color="0.3", mfc="white", label="no leak shown"))
    figure.set_figwidth(figure.get_figwidth() + 1)
    figure.legend(handles=keys, loc="outside right center", frameon=False, fontsize=8)
    return figure


def _scale_leakage(axes: Axes, values: list[float]) -> None:
    """An exact copy's PSNR is so high that it would press all other points flat."""
    if min(values) > 1 and max(values) > 4 * min(values):
        axes.set_yscale("log")
        _log_ticks(axes.yaxis, StrMethodFormatter("{x:g}"), values)


def _log_ticks(axis: Axis, formatter: Formatter, values: list[float]) -> None:
    span = max(values) / min(values)
    axis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if span < 16 else (1, 3) if span < 200 else (1,))
    )
    axis.set(major_formatter=formatter, minor_formatter=NullFormatter())


def _pdf(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        figure.savefig(buffer, format="pdf", metadata={"CreationDate": None})
    return buffer.getvalue()
