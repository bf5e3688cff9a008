"""Write each point's name near it, where it covers no other name, point or dashed line."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

Point = tuple[float, float]

_DISTANCES = (5, 12, 20, 30, 42, 56, 72)
"""In points. A name beyond the first is tied to its point by a line."""
_DIRECTIONS = [math.radians(angle) for angle in (0, 180, 90, 270, 45, 135, 315, 225)]
_MARKER, _PADDING = 3.5, 1.0


def name_points(figure: Figure, axes: Axes, named: Sequence[tuple[str, Point]]) -> None:
    """Call it last, since it relies on the figure's layout staying as it is."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    scale, frame = figure.dpi / 72, axes.get_window_extent()
    centres = axes.transData.transform([point for _, point in named])
    taken = [Bbox([centre, centre]).padded(_MARKER * scale) for centre in centres]
    across = (line for line in axes.lines if line.get_linestyle() == "--")
    taken += [line.get_window_extent().padded(scale) for line in across]
    crowding = [sum(math.dist(own, other) < 40 * scale for other in centres) for own in centres]
    for at in np.argsort(crowding, kind="stable")[::-1]:
        name, point = named[at]
        text = axes.annotate(
            name,
            point,
            (0, 0),
            textcoords="offset points",
            size=8,
            ha="center",
            va="center",
            parse_math=False,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 0.5},
        )
        half = np.array(text.get_window_extent().size) / 2
        places: list[tuple[Any, ...]] = []
        for distance in _DISTANCES:
            for angle in _DIRECTIONS:
                towards = np.array([math.cos(angle), math.sin(angle)])
                end = towards * distance * scale
                offset = end + np.sign(towards.round(3)) * half
                box = Bbox([centres[at] + offset - half, centres[at] + offset + half])
                faults = box.count_overlaps(taken) + (
                    not all(frame.contains(*p) for p in box.corners())
                )
                # With no line, a reader takes the name for that of the nearest point.
                gaps = np.linalg.norm(centres - centres.clip(box.min, box.max), axis=1)
                faults += distance == _DISTANCES[0] and np.sum(gaps < gaps[at] + 2 * scale) > 1
                places.append((faults, len(places), distance, end, offset, box))
        _, _, distance, end, offset, box = min(places, key=lambda place: place[:2])
        text.set_position(tuple(offset / scale))
        taken.append(box.padded(_PADDING * scale))
        if distance > _DISTANCES[0]:
            line = {"arrowstyle": "-", "color": "0.4", "lw": 0.5, "shrinkA": 0, "shrinkB": 3}
            axes.annotate(
                "", point, tuple(end / scale), textcoords="offset points", arrowprops=line
            )
            along = (centres[at] + share * end for share in np.linspace(0.3, 1, 8))
            taken += [Bbox([spot, spot]).padded(scale) for spot in along]
