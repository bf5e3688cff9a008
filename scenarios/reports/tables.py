"""A run's headline figures, as the terminal and the report both show them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

from .formats import metric, metric_names, number, percent, privacy, size

Cell = Callable[[dict[str, Any]], str]
"""Shows one column of an attack's scores."""


@dataclass(frozen=True)
class Table:
    """Plain text, which each medium escapes for itself."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()


def federation_table(rounds: list[dict[str, Any]]) -> Table:
    last = rounds[-1]
    names = metric_names(last)
    cells = {
        "Rounds": str(last["round"]),
        **{f"Test {name}": metric(name, last[name]) for name in names},
        "Test loss": number(last["loss"], 3),
        "Sent by clients": size(sum(row["bytes_up"] for row in rounds)),
        "Replies left out": str(sum(len(row["failures"]) for row in rounds)),
    }
    if "cut_edges" in last:
        cells["Cut edges"] = f"{last['cut_edges']:,} of {last['edges']:,}"
    if "personal_clients" in last:
        cells["Own data, unadapted"] = metric(names[0], last[f"unadapted_{names[0]}"])
        cells["Own data, adapted"] = metric(names[0], last[f"personal_{names[0]}"])
    if last["epsilon"] is not None:
        cells["Privacy"] = privacy(last)
    return Table("Federation", list(cells), [list(cells.values())])


def attack_table(results: list[dict[str, Any]]) -> Table:
    """A row for each attack, and a mean for each group of them with equal settings."""
    scores = [result["scores"] or {} for result in results]
    groups: dict[str, list[dict[str, Any]]] = {}
    for result, score in zip(results, scores, strict=True):
        groups.setdefault(_variant(result, results), []).append(score)
    columns = _graph_columns() if any("edge_f1" in s for s in scores) else _image_columns(scores)
    named = [
        (result["observation"] + _variant(result, results) + _stopped(result), score)
        for result, score in zip(results, scores, strict=True)
    ]
    if not any(map(_stopped, results)):
        named += [(f"mean{name}", _means(s)) for name, s in groups.items() if len(s) > 1]
    rows = [[name, *(cell(score) for cell in columns.values())] for name, score in named]
    return Table("Reconstructions", ["Message", *columns], rows, _ignored(results))


def _ignored(results: list[dict[str, Any]]) -> list[str]:
    """What the attacks did not use. Each sentence comes once, after the rows that it is about."""
    about: dict[str, list[str]] = {}
    for result in results:
        for sentence in result["details"].get("ignored", ()):
            about.setdefault(sentence, []).append(result["observation"] + _variant(result, results))
    return [
        f"{'Each attack' if len(names) == len(results) > 1 else ', '.join(names)}: {sentence}"
        for sentence, names in about.items()
    ]


def _image_columns(scores: list[dict[str, Any]]) -> dict[str, Cell]:
    decibels = partial(number, digits=1)
    columns = {"PSNR, dB (baseline)": _beside(decibels, "psnr", "baseline_psnr")}
    if any(len(score.get("images", ())) > 1 for score in scores):
        columns["Most leaked (least)"] = _beside(decibels, "most_leaked_psnr", "least_leaked_psnr")
    columns["SSIM (baseline)"] = _beside(number, "ssim", "baseline_ssim")
    if any("lpips" in score for score in scores):
        columns["LPIPS (baseline)"] = _beside(number, "lpips", "baseline_lpips")
    if any(score.get("pool_size") for score in scores):
        columns["Identified (chance)"] = _beside(percent, "identified", "identified_chance")
    columns["Labels found"] = lambda score: percent(score.get("label_accuracy"))
    if any("target_error" in score for score in scores):
        columns["Target error"] = lambda score: number(score.get("target_error"))
    return columns


def _graph_columns() -> dict[str, Cell]:
    figures = {
        "Exact nodes (chance)": (percent, "exact_nodes"),
        "Feature F1": (number, "feature_f1"),
        "Edge F1": (number, "edge_f1"),
        "Edge AUC": (number, "edge_auc"),
        "Labels": (percent, "label_accuracy"),
        "Exact graph": (percent, "exact_graph"),
    }
    return {title: _beside(show, key, f"baseline_{key}") for title, (show, key) in figures.items()}


def _beside(show: Callable[[Any], str], key: str, other: str) -> Cell:
    """A score with another in brackets, which keeps the table within a terminal's width."""
    return lambda score: (
        show(score.get(key)) + ("" if score.get(key) is None else f" ({show(score.get(other))})")
    )


def _variant(result: dict[str, Any], results: list[dict[str, Any]]) -> str:
    """The settings that set this attack apart from the others, such as ` (seed 1)`."""
    own, parts = result["settings"], []
    for key, value in own.items():
        others = [other["settings"].get(key) for other in results]
        if all(other == value for other in others) or value is None or value is False:
            continue
        if isinstance(value, dict):
            alike = [other for other in others if other and other["name"] == value["name"]]
            parts.append(value["name"])
            parts += [f"{k} {v}" for k, v in value.items() if any(o.get(k) != v for o in alike)]
        else:
            parts.append(key if value is True else f"{key} {value}")
    return f" ({', '.join(parts)})" if parts else ""


def _stopped(result: dict[str, Any]) -> str:
    return ", interrupted" if result["details"].get("interrupted") else ""


def _means(scores: list[dict[str, Any]]) -> dict[str, float]:
    """Of the figures that every attack has, so that none is averaged away. Extremes stay so."""
    shared = [key for key in scores[0] if all(isinstance(s.get(key), float) for s in scores)]
    extremes: dict[str, Any] = {"most_leaked_psnr": max, "least_leaked_psnr": min}
    return {key: extremes.get(key, fmean)(score[key] for score in scores) for key in shared}
