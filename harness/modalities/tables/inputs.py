"""What a server knows of a client's rows."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor

from ...core.errors import InputError
from ...core.registry import Component, SettingError
from ..inputs import INPUTS, Inputs

if TYPE_CHECKING:
    import pandas as pd


class Column(Component):
    """How one column of a table becomes features.

    Args:
        categories: If there are any, the column is one feature for each, of which one is 1.
        mean: Otherwise it is the feature `(value - mean) / scale`, which is 0 if it is missing.
        flags_missing: A second feature is 1 where the value is missing.
    """

    name: str
    categories: tuple[str, ...] = ()
    mean: float = 0.0
    scale: PositiveFloat = 1.0
    flags_missing: bool = False

    @property
    def width(self) -> int:
        return len(self.categories) or 1 + self.flags_missing

    def encode(self, values: np.ndarray) -> np.ndarray:
        """From strings, of which an unknown one is the last category, or from floats and NaN."""
        if self.categories:
            places = {category: at for at, category in enumerate(self.categories)}
            found = np.array([places.get(value, self.width - 1) for value in values], np.int64)
            return found[:, None] == np.arange(self.width)
        missing = np.isnan(values)
        scaled = np.where(missing, 0, (values - self.mean) / self.scale)
        return np.column_stack([scaled, missing][: self.width])

    def decode(self, features: np.ndarray) -> np.ndarray:
        if self.categories:
            return np.array(self.categories, object)[features.argmax(1)]
        values = features[:, 0] * self.scale + self.mean
        return np.where(features[:, 1] > 0.5, np.nan, values) if self.flags_missing else values


@INPUTS.register("table")
class TableInput(Inputs):
    """What a server knows of a client's rows: `count` rows of `num_features` real numbers.

    For a model and rows of your own, `num_features` is enough. The `inputs` of a message that was
    captured in a federation also hold the table's encoding, so they can `encode` and `decode` rows.

    Args:
        num_features: How many numbers the model takes for a row.
        count: How many rows the client trained on. If it is left out, a captured message supplies
            it, and otherwise it is 1.
        bounds: The least and the greatest value, each one number or one for each feature. By
            default the values are unbounded.
        columns: The table's own columns, in the order of the features that they became.

    Examples:
        >>> age = {"name": "age", "mean": 40, "scale": 10}
        >>> table = TableInput(3, columns=[age, {"name": "sex", "categories": ["f", "m"]}])
        >>> table.decode(torch.tensor([[0.5, 0.9, 0.1]])).to_dict("records")
        [{'age': 45.0, 'sex': 'f'}]
    """

    noun = "row"

    num_features: PositiveInt
    count: PositiveInt = 1
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    columns: tuple[Column, ...] = ()

    def __init__(
        self,
        num_features: int,
        count: int | None = None,
        bounds: Sequence[float | Sequence[float] | Tensor] | None = None,
        columns: Sequence[Column | Mapping[str, Any]] = (),
    ) -> None:
        # A count that was not given is 1, and yields to the one that a captured message reports.
        given = {} if count is None else {"count": count}
        super().__init__(num_features=num_features, bounds=bounds, columns=columns, **given)

    @field_validator("bounds", mode="before")
    @classmethod
    def _as_tuples(cls, bounds: Any) -> Any:
        if bounds is not None and (not isinstance(bounds, Sequence) or len(bounds) != 2):
            raise ValueError(f"must be (least, greatest), not {bounds!r}.")
        return bounds and [np.asarray(bound).ravel().tolist() for bound in bounds]

    @model_validator(mode="after")
    def _fit_the_features(self) -> Self:
        features = self.num_features
        if self.bounds and not {1, features}.issuperset(map(len, self.bounds)):
            raise SettingError("bounds", f"each must be one number, or {features}.")
        if self.bounds and np.greater(*self.bounds).any():
            raise SettingError("bounds", "the least value is above the greatest.")
        if self.columns and (width := sum(c.width for c in self.columns)) != features:
            raise SettingError("columns", f"they make {width} features, not {features}.")
        if len({column.name for column in self.columns}) < len(self.columns):
            raise SettingError("columns", "two have the same name.")
        return self

    @property
    def known_count(self) -> int:
        return self.count

    def with_count(self, count: int) -> "TableInput":
        return TableInput(self.num_features, count, self.bounds, self.columns)

    @property
    def example_shape(self) -> tuple[int, ...]:
        return (self.num_features,)

    def factory_keywords(self) -> dict[str, Any]:
        return dict.fromkeys(("num_features", "in_features"), self.num_features)

    def placeholder(self, count: int = 2) -> Tensor:
        return torch.zeros(count, self.num_features)

    def spans(self) -> list[tuple[Column, slice]]:
        """Each column and its features. With no `columns`, each feature is one: x0, x1, ..."""
        columns = self.columns or [Column(name=f"x{at}") for at in range(self.num_features)]
        edges = pairwise(accumulate((column.width for column in columns), initial=0))
        return [(column, slice(*edge)) for column, edge in zip(columns, edges, strict=True)]

    def encode(self, table: "pd.DataFrame") -> Tensor:
        """Rows in the table's own names and units, as the model takes them."""
        from .cells import Cells, find_column  # pandas is slow to import.

        rows = np.empty((len(table), self.num_features), np.float32)
        names = list(map(str, table.columns))
        for column, span in self.spans():
            cells = Cells(column.name, table.iloc[:, find_column(names, column.name, "")])
            rows[:, span] = column.encode(cells.categories if column.categories else cells.numbers)
        return torch.from_numpy(rows)

    def decode(self, rows: Tensor) -> "pd.DataFrame":
        """Rows of features in the table's own names and units. A missing number is NaN."""
        import pandas as pd  # Slow to import.

        if rows.shape[1:] != self.example_shape:
            raise InputError(
                f"Rows must have the shape (count, {self.num_features}), not {tuple(rows.shape)}."
            )
        features = rows.detach().cpu().double().numpy()
        return pd.DataFrame({c.name: c.decode(features[:, span]) for c, span in self.spans()})
