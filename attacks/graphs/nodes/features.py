"""Node features from the row space, by the strongest route that the evidence allows."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...effort import Stop
from ..row_space import RowSpace
from .censored import decode_censored
from .peeling import completed, peel
from .sparse_basis import sparse_basis

_CLEAR = 0.03
_MOST_WORDS = 6000


@dataclass(frozen=True, eq=False)
class Features:
    """A row for each node, over the words in use.

    Attributes:
        rows: Sparse rows are known up to a factor each. With the route "span", only their span is.
        route: How they were found.
        complete: They account for the whole gradient of the first layer.
    """

    rows: Tensor
    route: Literal["sparse basis", "peeling", "span"]
    complete: bool


def recover_features(space: RowSpace, stop: Stop) -> Features:
    sparse = None
    if not space.saturated and space.blur < _CLEAR:
        rows = sparse_basis(space.basis.numpy(), space.blur, stop)
        if rows is not None and len(rows):
            sparse = Features(torch.from_numpy(rows), "sparse basis", len(rows) == space.rank)
            if sparse.complete and "counts" in scalings(sparse.rows):
                return sparse
    if len(space.words) <= _MOST_WORDS:
        columns = space.columns.numpy()
        if space.truncated:
            rows, proven = decode_censored(columns, space.sent_noise, stop)
            if proven > 0.5:
                return Features(torch.from_numpy(rows), "peeling", proven == 1)
        rows, explained = peel(completed(columns, stop) if space.truncated else columns, stop)
        # Under top-k, what was not sent can excuse every entry, so that no row is needed.
        if len(rows) and (explained == 1 or (sparse is None and explained > 0.1)):
            return Features(torch.from_numpy(rows), "peeling", explained == 1)
    return sparse or Features(space.basis, "span", not space.saturated)


def is_binary(rows: Tensor) -> bool:
    return bool(((rows == 0) | (rows == 1)).all())


def scalings(rows: Tensor) -> dict[str, Tensor]:
    """The rows under each usual convention for their size, without repeats."""
    least = rows.where(rows > 0, torch.inf).amin(1, keepdim=True)
    counts = rows / least
    whole = bool((counts - counts.round()).abs().max() < 0.05)
    options = {"counts": counts.round()} if whole else {}
    options |= {
        "unit sum": torch.nn.functional.normalize(rows, p=1),
        "unit length": torch.nn.functional.normalize(rows),
        "unit maximum": rows,
    }
    distinct: dict[str, Tensor] = {}
    for name, scaled in options.items():
        if not any(torch.allclose(scaled, other) for other in distinct.values()):
            distinct[name] = scaled
    return distinct
