"""How reconstructed rows are shown."""

import math
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from attacks.tables.scoring import TOLERANCE, table_of
from harness.modalities.tables.inputs import TableInput

from .formats import number, percent
from .table import Table
from .view import VIEWS, Cell, Comparison, Measure, Scores, View

_MOST_ROWS, _MOST_COLUMNS = 32, 40
_WRONG = "✗"


@VIEWS.register("table")
class TableView(View):
    """Shows rebuilt rows beside the true ones, with their scores."""

    heading = "What the messages leaked of their rows"
    measures: ClassVar[dict[str, Measure]] = {
        "cell_accuracy": Measure("Cells right", percent),
        "row_accuracy": Measure("Whole rows", percent),
    }

    def explanation(self, scores: list[Scores]) -> str:
        return (
            "Rows are matched one to one. A category is right if it is the true one, and a number "
            f"if it is within {TOLERANCE} standard deviations of its column. The baseline is what "
            "an attacker with no update gets: each column's commonest public value. A lucky guess "
            "is the best in a hundred batches of public rows."
        )

    def columns(self, scores: list[Scores]) -> dict[str, Cell]:
        columns = super().columns(scores)
        columns["Cells by a lucky guess"] = lambda score: percent(score.get("lucky_cell_accuracy"))
        if any(score.get("label_accuracy") is not None for score in scores):
            columns["Labels found"] = lambda score: percent(score.get("label_accuracy"))
        if any("target_error" in score for score in scores):
            columns["Target error"] = lambda score: number(score.get("target_error"))
        return columns

    def cards(self, compared: Comparison) -> Table:
        """Each private row above the rebuilt one, or rebuilt rows alone if there is no truth."""
        found, truth, inputs = compared.found, compared.truth, table_of(compared.found)
        names = [column.name for column, _ in inputs.spans()]
        matches = compared.scores["rows"] if truth and compared.scores else None

        def line(title: str, rows: Tensor, labels: Tensor, at: int, wrong: Any = ()) -> list[str]:
            cells = [
                f"{text} {_WRONG}" if column in wrong else text
                for column, text in enumerate(_texts(inputs, rows[at]))
            ]
            return [title, *cells, compared.label_text(labels[at])]

        lines = []
        for at in range(min(len(found.inputs), _MOST_ROWS)):
            match: dict[str, Any] = matches[at] if matches else {"match": at, "wrong": ()}
            if truth and matches:
                lines.append(line(f"Private {at + 1}", truth["inputs"], truth["labels"], at))
            rebuilt = found.inputs, found.labels, match["match"], match["wrong"]
            lines.append(line(f"Rebuilt {at + 1}", *rebuilt))
        notes = [f"{_WRONG} marks a cell that is wrong."] if matches else []
        hidden = {"rows": len(found.inputs) - _MOST_ROWS, "columns": len(names) - _MOST_COLUMNS}
        notes += [f"Further {noun} not shown: {n:,}." for noun, n in hidden.items() if n > 0]
        return Table("Rebuilt rows", ["Row", *names[:_MOST_COLUMNS], "Target"], lines, notes)


def _texts(inputs: TableInput, row: Tensor) -> list[str]:
    features = row[None].double().numpy()
    spans = inputs.spans()[:_MOST_COLUMNS]
    return [_text(column.decode(features[:, span])[0], column.scale) for column, span in spans]


def _text(value: str | float, scale: float) -> str:
    """A number to about a thousandth of its column's scale, beyond which it may be rounding."""
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "missing"
    decimals = max(0, 3 - math.ceil(math.log10(scale)))
    return np.format_float_positional(round(value, decimals) + 0.0, trim="-")
