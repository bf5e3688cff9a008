"""What all figures share. They use no pyplot, so they touch no global state and need no screen."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
"""Okabe and Ito's, which colour-blind readers can tell apart."""

Series = tuple[Sequence[float], Sequence[float]]


def new_axes(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure, (axes,) = new_panels(x_label, [y_label])
    return figure, axes


def new_panels(x_label: str, y_labels: Sequence[str]) -> tuple[Figure, list[Axes]]:
    """Side by side, one for each of `y_labels`."""
    figure = Figure(figsize=(2.5 + 2.5 * len(y_labels), 3.1), layout="constrained")
    panels = list(figure.subplots(1, len(y_labels), squeeze=False)[0])
    for axes, y_label in zip(panels, y_labels, strict=True):
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.set_prop_cycle(color=COLOURS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, panels


def line_chart(
    lines: Mapping[str, Series], x_label: str, y_label: str, *, percent: bool = False
) -> Figure:
    """Lines over whole numbers, such as rounds or steps."""
    figure, axes = new_axes(x_label, y_label)
    for label, (x, y) in lines.items():
        axes.plot(x, y, label=label, marker="o" if len(x) <= 30 else None, markersize=3.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if len(lines) > 1:
        axes.legend(frameon=False)
    return figure


def png_bytes(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150, metadata={"Software": None})
    return buffer.getvalue()


def data_uri(picture: Figure | bytes) -> str:
    """A figure or PNG bytes, for an `<img>` that needs no other file."""
    data = png_bytes(picture) if isinstance(picture, Figure) else picture
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
