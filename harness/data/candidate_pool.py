"""What a membership trial may draw from a dataset."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..modalities.examples import Examples

if TYPE_CHECKING:
    from .dataset import LoadedData

_MOST_NUMBERS = 2**25


class CandidatePool:
    """This one suits data whose examples are independent of each other."""

    def __init__(self, data: "LoadedData") -> None:
        self._data = data

    @property
    def labels(self) -> Tensor:
        """The target of each row, or `IGNORED` for one that cannot be a candidate."""
        return self._data.row_labels

    def room(self) -> float:
        """How many candidates a trial can hold, and again how many public examples."""
        return _MOST_NUMBERS / math.prod(self._data.inputs.example_shape)

    def examples(self, rows: np.ndarray) -> Examples:
        return self._data.shard(torch.from_numpy(rows))

    def public(self) -> Examples | None:
        return self._data.test_examples() if self._data.test_is_public else None

    def members(self, trained_on: Examples, rows: np.ndarray) -> Examples:
        """Those that shaped the message of clients who hold `rows`, in the form of `examples`."""
        return trained_on

    def stored(self, examples: Examples) -> Params:
        """As the attacker gets them: `inputs`, `labels`, and whatever else the model takes."""
        return examples.truth()

    def links(
        self, trained_on: Examples, rows: np.ndarray, places: np.ndarray, rng: np.random.Generator
    ) -> Params:
        """`pairs` of candidates and `is_edge`, for data that has edges.

        `places` has the position of each of `members` among the candidates, or -1.
        """
        return {}
