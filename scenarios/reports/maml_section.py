"""The part of a report that shows how meta-training went."""

import math
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from harness.core.storage import read_json

from ..runs.folder import RunFolder
from ..views.figures import COLOURS, data_uri, line_chart, new_axes
from ..views.formats import component_text, counted
from ..views.table import Table

Row = dict[str, Any]

_BATCH_NORM = {
    "transductive": "a task's queries are normalised together, so each prediction sees the others",
    "inductive": "queries are normalised by the support set's statistics, and see no other query",
    "frozen": "every example is normalised by the model's stored statistics",
    "running": "queries are normalised by statistics kept from training, and see no other query",
}


def maml_section(run: RunFolder) -> dict[str, Any]:
    """The "notes", "table" and "charts" of a run, finished or not."""
    rounds, results = run.rounds(), _results(run)
    charts = {}
    if "fit" in results:
        charts["A new wave, before and after adaptation"] = _fit_chart(results["fit"])
    if rounds:
        caption = "Learning curve on validation tasks, with its 95% interval"
        charts[caption] = _score_chart(rounds, "round", "Iteration", run.settings)
    if results:
        caption = "Adaptation curve on test tasks, with its 95% interval"
        charts[caption] = _score_chart(results["adaptation"], "steps", "Inner steps", run.settings)
    return {
        "notes": _notes(run.settings, rounds, results),
        "table": maml_table(run),
        "charts": {caption: data_uri(figure) for caption, figure in charts.items()},
    }


def maml_table(run: RunFolder) -> Table:
    results = _results(run)
    score, name = _score_of(run.settings)
    header = ["Tasks", "Inner steps", f"{name}, 95% interval"]
    if not results:
        return Table("Meta-learning", header, [])
    tests, steps = f"{results['test']['tasks']:,} test", results["test"]["steps"]
    rows = [
        [tests, "0", _with_interval(results["adaptation"][0], score)],
        [tests, str(steps), _with_interval(results["test"], score)],
    ]
    if baseline := results.get("baseline"):
        header.insert(0, "Method")
        rows = [[run.settings["algorithm"]["name"], *row] for row in rows]
        rows.append(["fine-tuning", tests, str(steps), _with_interval(baseline["test"], score)])
    if results["batch_norm"]:
        header.append("BatchNorm")
        rows = [[*row, results["batch_norm"]] for row in rows]
    return Table("Meta-learning", header, rows)


def _results(run: RunFolder) -> Row:
    path = run.path / "results.json"
    return read_json(path) if path.exists() else {}


def _score_of(settings: Row) -> tuple[str, str]:
    return ("accuracy", "Accuracy") if settings["ways"] else ("loss", "Mean squared error")


def _with_interval(row: Row, score: str) -> str:
    mean, interval = row[score], row[f"{score}_ci95"]
    if mean is None:
        return "diverged"
    return f"{mean:.2%} ± {interval:.2%}" if score == "accuracy" else f"{mean:.3f} ± {interval:.3f}"


def _notes(settings: Row, rounds: list[Row], results: Row) -> list[str]:
    ways = f"{settings['ways']}-way " if settings["ways"] else ""
    notes = [
        f"{component_text(settings['algorithm'])} trained {component_text(settings['model'])} on "
        f"{ways}{settings['shots']}-shot tasks from {component_text(settings['dataset'])}, with "
        f"{counted(settings['steps'], 'inner step')} at a rate of {settings['inner_lr']:g}."
    ]
    if not results:
        done = rounds[-1]["round"] if rounds else 0
        return [
            *notes,
            f"Unfinished: {done:,} of {settings['iterations']:,} iterations have run, and no test "
            "task has been scored. Continue with --resume.",
        ]
    notes.append(
        f"The weights of iteration {results['validation']['round']:,} of "
        f"{settings['iterations']:,} did best on {settings['validation_tasks']:,} validation "
        "tasks, and only they met the test tasks. Intervals are over tasks, not over seeds."
    )
    if "classes" in results:
        train, validation, test = (len(names) for names in results["classes"].values())
        notes.append(
            f"No class is in two splits: {train:,} are for training, {validation:,} for "
            f"validation and {test:,} for testing. Chance is {1 / settings['ways']:.1%}."
        )
    if baseline := results.get("baseline"):
        notes.append(
            "The fine-tuning baseline was pre-trained on the training classes for "
            f"{counted(baseline['validation']['epochs'], 'epoch')}, a number chosen on the same "
            "validation tasks, and then adapted in the same way to the same test tasks. Other "
            "test classes can move both figures far beyond their intervals."
        )
    if mode := results["batch_norm"]:
        notes.append(f"BatchNorm is {mode}: {_BATCH_NORM[mode]}.")
    return [*notes, results["credit"]] if results.get("credit") else notes


def _score_chart(rows: list[Row], x_key: str, x_label: str, settings: Row) -> Figure:
    score, name = _score_of(settings)
    x = [row[x_key] for row in rows]
    means, widths = (
        [math.nan if row[key] is None else row[key] for row in rows]
        for key in (score, f"{score}_ci95")
    )
    figure = line_chart({name: (x, means)}, x_label, name)
    (axes,) = figure.axes
    low, high = ([m + sign * w for m, w in zip(means, widths, strict=True)] for sign in (-1, 1))
    axes.fill_between(x, low, high, color=COLOURS[0], alpha=0.2, linewidth=0)
    if score == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.set_ylim(bottom=0)
    return figure


def _fit_chart(fit: dict[str, list[float]]) -> Figure:
    figure, axes = new_axes("x", "y")
    axes.plot(fit["x"], fit["truth"], color="0.7", linewidth=3, label="true wave")
    axes.plot(fit["x"], fit["before"], color=COLOURS[1], linestyle="--", label="before")
    axes.plot(fit["x"], fit["after"], color=COLOURS[0], label="after")
    axes.plot(fit["support_x"], fit["support_y"], "k^", markersize=5, label="support")
    figure.legend(loc="outside upper center", ncols=4, frameon=False, columnspacing=1)
    return figure
