"""What a membership trial may draw from a dataset."""

import hashlib
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..modalities.examples import Examples

if TYPE_CHECKING:
    from .dataset import LoadedData


class CandidatePool:
    """This one suits data whose examples are independent of each other."""

    def __init__(self, data: "LoadedData") -> None:
        self._data = data

    @property
    def labels(self) -> Tensor:
        """The target of each row, or `IGNORED` for one that cannot be a candidate."""
        return self._data.row_labels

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


def fingerprints(examples: Examples) -> list[bytes]:
    """Equal for examples with equal inputs, whatever their targets."""
    found = []
    for cut in examples.evaluation_batches():
        part = examples.subset(cut)
        inputs = _inputs(part)
        if all(len(tensor) == len(part) for tensor in inputs):
            found += [_digest(own) for own in zip(*inputs, strict=True)]
        else:
            found += [_digest(_inputs(part.subset(slice(at, at + 1)))) for at in range(len(part))]
    return found


def _inputs(examples: Examples) -> list[np.ndarray]:
    inputs = (tensor for name, tensor in examples.truth().items() if name != "labels")
    return [tensor.detach().cpu().float().contiguous().numpy() for tensor in inputs]


def _digest(arrays: tuple[np.ndarray, ...] | list[np.ndarray]) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()
