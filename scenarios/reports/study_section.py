"""A study's report, and the files beside it."""

from pathlib import Path
from typing import Any

from attacks.audits.content import CONTENT
from harness.core.errors import InputError
from harness.core.storage import check_format, read_json, write_atomically

from ..audits.verdicts import LEAKS
from ..runs.folder import RunFolder
from ..runs.records import PICTURE, RESULT
from .attack_section import shown_attack
from .study_captions import SCORES, caption
from .study_columns import Row, measures_of, remarks, title_of, varying_axes, with_interval
from .study_csv import as_csv
from .study_figures import write_figures
from .study_latex import as_latex
from .study_membership import study_membership_table
from .study_tables import audits_table, study_table

_MOST_PICTURED = 60
_ONE_ATTACK = "This verdict rests on one attack. Run the study again to put the others to it."


def study_section(run: RunFolder) -> dict[str, Any]:
    """What the page shows. Writes `results.csv`, `table.tex` and `figures/` on the way."""
    file = run.path / "results.json"
    if not file.exists():
        raise InputError(f"The study in {run.path} is unfinished. Run `metamonkey study` again.")
    results = read_json(file)
    check_format(results, file)
    rows = results["cells"]
    for row in rows:
        _upgrade(row, run.settings["attack"])
    write_atomically(run.path / "results.csv", as_csv(rows))
    write_atomically(run.path / "table.tex", as_latex(rows))
    axes = varying_axes(rows)
    return {
        "table": study_table(rows),
        "audits": audits_table(rows),
        "caption": caption(rows),
        "membership": study_membership_table(rows),
        "scores": SCORES,
        "charts": write_figures(rows, run.path),
        "cells": [_cell(run, row, title_of(row, axes)) for row in rows if row["audits"]],
    }


def _upgrade(row: Row, attack: Row) -> None:
    """The first studies knew two modalities, one metric, one audit and one attack."""
    is_graph = "feature_f1" in (row.get("measures") or ())
    row.setdefault("modality", "graph" if is_graph else "images")
    if (figures := row["figures"]) and "metric" not in figures:
        figures["metric"], figures["utility"] = "accuracy", figures["accuracy"]
        figures["personal_utility"] = figures["personal_accuracy"]
    if "audits" not in row:
        scores = {"figure": "leakage", "baseline": "baseline"}
        content = {key: (figures or {}).get(stored) for key, stored in scores.items()}
        row["audits"] = {CONTENT: content | {"verdict": row["verdict"], "measure": ""}}
    if row["audits"]:
        row.setdefault("attack", attack)
    for own in row["audits"].values():
        if own["verdict"] != LEAKS and "kinds" not in own:
            own["caveats"] = [*own.get("caveats", ()), _ONE_ATTACK]


def _cell(run: RunFolder, row: Row, title: str) -> dict[str, Any]:
    examples = {
        f"Round {example['round']}, seed {example['seed']}": _example(run, example)
        for example in (row["examples"] if row["cell"] <= _MOST_PICTURED else ())
    }
    notes = [f"Seed {seed} failed. {why}" for seed, why in row["failures"].items()]
    notes = notes or remarks(CONTENT, row)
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
