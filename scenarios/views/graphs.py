"""How recovered graphs are shown."""

from colorsys import hsv_to_rgb
from typing import Any, ClassVar

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from torch import Tensor

from attacks import Reconstruction
from meta import Params

from .figures import png_bytes
from .formats import percent
from .view import VIEWS, Cell, Comparison, Measure, Scores, View

Edges = set[tuple[int, int]]

_WRONG = "#d00000"
_CLASSES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#f0e442", "#8c6d31", "#756bb1")
_MOST_LAID_OUT = 400
_EDGE_STYLES: dict[str, dict[str, Any]] = {
    "edge": {"color": "0.55", "linewidth": 1.0},
    "missed edge": {"color": _WRONG, "linewidth": 1.2, "linestyle": ":"},
    "false edge": {"color": _WRONG, "linewidth": 1.2},
}


@VIEWS.register("graph")
class GraphView(View):
    """Draws a recovered graph beside the true one, with its scores."""

    heading = "What the messages leaked of their graphs"
    measures: ClassVar[dict[str, Measure]] = {
        "exact_nodes": Measure("Exact nodes (chance)", percent),
        "feature_f1": Measure("Feature F1"),
        "edge_f1": Measure("Edge F1"),
        "edge_auc": Measure("Edge AUC"),
        "label_accuracy": Measure("Labels", percent),
        "exact_graph": Measure("Exact graph", percent),
    }

    def explanation(self, scores: list[Scores]) -> str:
        return (
            "Scores follow a one-to-one matching of nodes. In brackets is chance: what an attacker "
            "gets who has no update, but is told how many nodes, words and edges there are, and "
            "the commonest words and label."
        )

    def columns(self, scores: list[Scores]) -> dict[str, Cell]:
        return {measure.title: measure.beside(key) for key, measure in self.measures.items()}

    def picture(self, compared: Comparison) -> bytes:
        return _graphs_png(compared.found, compared.truth, compared.scores)


def _graphs_png(found: Reconstruction, truth: Params | None, scores: Scores | None) -> bytes:
    """The true graph beside the recovered one, on the same places, with errors in red."""
    if truth is None or scores is None:
        figure = Figure(figsize=(4.5, 4), layout="constrained")
        edges = _edges(found.edge_index, np.arange(len(found.inputs)))
        places = _layout(len(found.inputs), edges)
        _draw(figure.add_subplot(), "Rebuilt", places, found.labels, {"edge": edges})
        return png_bytes(figure)

    count, matches = len(truth["inputs"]), np.array(scores["matches"])
    # Recovered nodes take their matches' numbers, and invented ones those after.
    numbers = np.full(len(found.inputs), -1)
    numbers[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
    invented = numbers < 0
    numbers[invented] = count + np.arange(invented.sum())
    true, rebuilt = _edges(truth["edge_index"], np.arange(count)), _edges(found.edge_index, numbers)
    places = _layout(count + int(invented.sum()), true)

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    _draw(left, "Private", places, truth["labels"], {"edge": true})
    kinds = {"edge": true & rebuilt, "missed edge": true - rebuilt, "false edge": rebuilt - true}
    _draw(right, "Rebuilt", places, found.labels, kinds, numbers)

    labels = np.pad(truth["labels"].numpy(), (0, len(places) - count), constant_values=-1)[numbers]
    marks: dict[str, tuple[Any, dict[str, Any]]] = {
        "wrong or missing features": (
            [node for node in range(len(places)) if node >= count or not scores["exact"][node]],
            {"marker": "o", "markersize": 1.5 * _size(places), "markerfacecolor": "none"},
        ),
        "wrong label": (
            numbers[(labels >= 0) & (labels != found.labels.numpy())],
            {"marker": "x", "markersize": 0.7 * _size(places)},
        ),
    }
    keys = [Line2D([], [], label=kind, **_EDGE_STYLES[kind]) for kind in list(kinds)[1:]]
    for name, (nodes, style) in marks.items():
        keys += right.plot(
            *places[nodes].T, linestyle="", color=_WRONG, label=name, zorder=4, **style
        )
    title = "Colours are labels, and white is none."
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False, title=title)
    return png_bytes(figure)


def _edges(edge_index: Tensor | None, numbers: np.ndarray) -> Edges:
    pairs = [] if edge_index is None else numbers[edge_index.numpy()].T.tolist()
    return {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}


def _layout(count: int, edges: Edges) -> np.ndarray:
    graph = nx.empty_graph(count)
    graph.add_edges_from(sorted(edges))
    if count > _MOST_LAID_OUT or count < 3:
        places = nx.circular_layout(graph)
    elif nx.is_connected(graph):
        places = nx.kamada_kawai_layout(graph)
    else:
        # A hub that is not drawn keeps the components near one another.
        graph.add_edges_from([(count, min(part)) for part in nx.connected_components(graph)])
        places = nx.kamada_kawai_layout(graph)
    return np.array([places[node] for node in range(count)]).reshape(-1, 2)


def _size(places: np.ndarray) -> float:
    return float(np.clip(45 / np.sqrt(len(places) + 1), 3, 11))


def _colour(label: int) -> str:
    if label < len(_CLASSES):
        return _CLASSES[label] if label >= 0 else "white"
    # Steps of the golden ratio never come back to a hue.
    return to_hex(hsv_to_rgb(label * 0.618034 % 1, 0.45, 0.6 + 0.15 * (label % 3)))


def _draw(
    axes: Axes,
    title: str,
    places: np.ndarray,
    labels: Tensor,
    edges: dict[str, Edges],
    numbers: np.ndarray | None = None,
) -> None:
    for kind, pairs in edges.items():
        lines = [places[list(pair)] for pair in sorted(pairs)]
        axes.add_collection(LineCollection(lines, **_EDGE_STYLES[kind]))
    colours = [_colour(label) for label in labels.tolist()]
    shown = places[: len(labels)] if numbers is None else places[numbers]
    size = _size(places) ** 2
    axes.scatter(
        shown[:, 0], shown[:, 1], size, colours, edgecolors="0.2", linewidths=0.6, zorder=3
    )
    axes.set(title=title, xticks=[], yticks=[], frame_on=False)
