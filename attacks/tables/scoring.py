"""How many cells of the private rows came back, beside what an attacker with no update gets."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from harness.core.errors import InputError
from harness.core.memory import check_memory
from harness.core.randomness import torch_stream
from harness.modalities.tables.examples import TableExamples, table_knowledge
from harness.modalities.tables.inputs import TableInput

from ..attack import Reconstruction
from ..images.scoring import _label_scores
from .domain import FEWER_ROWS

TOLERANCE = 0.319
"""In public standard deviations. A quarter of a Gaussian lies this near its mean (TabLeak)."""
EXACT_WITHIN = 0.01
_MOST_DRAWS, _FEWEST_DRAWS, _CELLS_FOR_DRAWS = 200, 3, 5 * 10**7


@dataclass(frozen=True, eq=False)
class _Cells:
    """Rows with one number for each column: a category's position, a value, or NaN if missing."""

    inputs: TableInput
    public: Tensor

    def of(self, rows: Tensor) -> np.ndarray:
        cells = []
        for column, span in self.inputs.spans():
            own = rows[:, span].double()
            if column.categories:
                cells.append(own.argmax(1).double())
            else:
                is_missing = (own[:, -1] > 0.5) & column.flags_missing
                cells.append(own[:, 0].masked_fill(is_missing, torch.nan))
        return torch.stack(cells, 1).numpy()

    def units(self) -> np.ndarray:
        """Each column's public standard deviation. 1 for a category, or where nothing varies."""
        public = np.ma.masked_invalid(self.of(self.public))
        deviations = public.std(0).filled(0)
        is_category = [bool(column.categories) for column, _ in self.inputs.spans()]
        return np.where(is_category | (deviations < 1e-9), 1, deviations)


def score_table(
    reconstruction: Reconstruction,
    rows: Tensor,
    labels: Tensor,
    *,
    pool: Tensor,
    commonest_row: Tensor | None = None,
) -> dict[str, Any]:
    """Score rebuilt rows against the true ones, beside a guess from public rows.

    Rows are matched one to one, and their columns are those of `reconstruction.description`. A
    category is right if it is the true one. A number is right within 0.319 of its column's standard
    deviation in `pool`, and a missing number is right only as missing. The result holds these JSON
    values:

    - `cell_accuracy`: the share of the cells that are right. It is the main score of an audit.
    - `row_accuracy` and `exact_rows`: the share of the rows that are right in every cell, and the
      same within 0.01 standard deviations.
    - Each of those with the prefix `baseline_`: the score of each column's commonest public value.
    - `most_leaked_cell_accuracy`: the cell accuracy of the row that leaked most.
    - `lucky_cell_accuracy`: what one in a hundred batches of public rows reaches as a guess.
    - `chance_row_accuracy` and `chance_exact_rows`: the means over `draws` such batches.
    - `fits_update`: whether the attacker could tell that it was right.
    - `label_accuracy` and `target_error`: as for images.
    - `columns`: the share that is right in each column.
    - `rows`: for each true row, the index of its `match`, that row as `rebuilt` in the table's own
      names and units, and the positions of the columns that are `wrong`.

    Args:
        reconstruction: The attack's result.
        rows: The true rows, as the model took them.
        labels: The true targets.
        pool: Public rows, in the same form.
        commonest_row: Each column's commonest public value. By default it is taken from `pool`.
    """
    guess, rows, pool = (t.detach().cpu() for t in (reconstruction.inputs, rows, pool))
    _check(guess, rows, labels, pool)
    inputs = table_of(reconstruction)
    if commonest_row is None:
        commonest_row = table_knowledge(TableExamples(pool, pool[:, 0], inputs))["commonest_row"]
    cells = _Cells(inputs, pool)
    units = cells.units()
    truth, public = cells.of(rows) / units, cells.of(pool) / units
    matches, errors = _matched(cells.of(guess) / units, truth)
    baseline = _errors(cells.of(commonest_row.cpu()[None]) / units, truth)
    scores: dict[str, Any] = _shares(errors) | {
        f"baseline_{key}": value for key, value in _shares(baseline).items()
    }

    draws = np.clip(_CELLS_FOR_DRAWS // (len(truth) * truth.size), _FEWEST_DRAWS, _MOST_DRAWS)
    picks = torch.randint(len(pool), (draws, len(rows)), generator=torch_stream(0, "blind guesses"))
    blind = [_shares(_matched(public[own], truth)[1]) for own in picks.numpy()]
    right, names = errors <= TOLERANCE, [column.name for column, _ in inputs.spans()]
    decoded = inputs.decode(guess[matches])
    rebuilt = decoded.astype(object).where(decoded.notna(), None).to_dict("records")
    return scores | {
        "most_leaked_cell_accuracy": float(right.mean(1).max()),
        "lucky_cell_accuracy": float(np.quantile([b["cell_accuracy"] for b in blind], 0.99)),
        "chance_row_accuracy": fmean(b["row_accuracy"] for b in blind),
        "chance_exact_rows": fmean(b["exact_rows"] for b in blind),
        "draws": len(blind),
        "fits_update": bool(
            reconstruction.details.get("verified") or reconstruction.mismatch < 1e-6
        ),
        **_label_scores(reconstruction.labels, labels, matches),
        "columns": dict(zip(names, right.mean(0).tolist(), strict=True)),
        "rows": [
            {"match": match, "wrong": np.flatnonzero(~own).tolist(), "rebuilt": row}
            for match, own, row in zip(matches, right, rebuilt, strict=True)
        ],
    }


def table_of(found: Reconstruction) -> TableInput:
    """Its description. Without one, every feature is a number."""
    described = found.description
    return described if isinstance(described, TableInput) else TableInput(found.inputs.shape[1])


def _check(guess: Tensor, rows: Tensor, labels: Tensor, pool: Tensor) -> None:
    if rows.dim() != 2 or not rows.numel() or guess.shape != rows.shape:
        raise InputError(
            f"The truth has shape {tuple(rows.shape)} and the reconstruction "
            f"{tuple(guess.shape)}. Both must be (rows, features)."
        )
    if len(labels) != len(rows):
        raise InputError(f"There are {len(labels)} true labels for {len(rows)} rows.")
    if pool.shape[1:] != rows.shape[1:] or not len(pool):
        raise InputError(f"pool needs rows of {rows.shape[1]} features, not {tuple(pool.shape)}.")
    for name, tensor in {"reconstruction": guess, "truth": rows, "pool": pool}.items():
        if not tensor.isfinite().all():
            raise InputError(f"The {name} holds NaN or infinity.")
    check_memory(48 * len(rows) ** 2, f"Scoring {len(rows):,} rows", f"{FEWER_ROWS}.")


def _errors(guess: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Missing is right only for missing."""
    both = np.isnan(guess) & np.isnan(truth)
    return np.where(both, 0, np.nan_to_num(abs(guess - truth), nan=np.inf))


def _matched(guess: np.ndarray, truth: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The pairing with the most cells right and, of those that tie, the nearest."""
    costs = np.zeros((len(truth), len(truth)))
    far = float(np.finfo(np.float32).max)
    for own, true in zip(*(np.nan_to_num(t, nan=far).T for t in (guess, truth)), strict=True):
        apart = np.minimum(abs(own - true[:, None]), 1)
        costs += (apart > TOLERANCE) + apart / (2 * truth.size)
    matches = linear_sum_assignment(costs)[1]
    return matches.tolist(), _errors(guess[matches], truth)


def _shares(errors: np.ndarray) -> dict[str, float]:
    return {
        "cell_accuracy": float((errors <= TOLERANCE).mean()),
        "row_accuracy": float((errors <= TOLERANCE).all(1).mean()),
        "exact_rows": float((errors <= EXACT_WITHIN).all(1).mean()),
    }
