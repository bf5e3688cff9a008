"""Compressors that send some entries and their positions."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from itertools import accumulate
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from meta import Params

from ...core.registry import SettingError
from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor, Imitation
from ..parts import Encoded
from ..payload import PayloadError
from .gaps import check_gaps, to_gaps, to_positions
from .numerics import numpy_generator, widened, working_dtype

_SAMPLE_STRIDE = 61
"""A prime, so that the sample does not fall in step with a layer's rows."""


class Sparse(Compressor):
    """Keeps `ceil(ratio * n)` of `n` entries: of all tensors together, or of each `per_tensor`."""

    ratio: Annotated[float, Field(gt=0, le=1)] = 0.01
    per_tensor: bool = False

    compression_param_names = ("values", "gaps")

    @abstractmethod
    def _choose(self, rows: list[Tensor], count: int, generator: torch.Generator) -> np.ndarray:
        """`count` rising positions in `rows` laid end to end."""

    def _gain(self, size: int) -> float:
        return 1.0

    def _count(self, size: int) -> int:
        # The slack undoes rounding in the ratio: in floats, 0.07 * 100 is above 7.
        return math.ceil(self.ratio * size * (1 - 1e-15))

    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params:
        return self._encode_together([tensor], generator)[0]

    def encode_all(self, tensors: Params, generator: torch.Generator) -> dict[str, Params]:
        if self.per_tensor or not tensors:
            return super().encode_all(tensors, generator)
        encoded = self._encode_together(list(tensors.values()), generator)
        return dict(zip(tensors, encoded, strict=True))

    def _encode_together(self, tensors: list[Tensor], generator: torch.Generator) -> list[Params]:
        rows = [tensor.flatten() for tensor in tensors]
        starts = [0, *accumulate(row.numel() for row in rows)]
        chosen = self._choose(rows, self._count(starts[-1]), generator)
        cuts, gain = np.searchsorted(chosen, starts), self._gain(starts[-1])
        encoded = []
        for at, row in enumerate(rows):
            positions = chosen[cuts[at] : cuts[at + 1]] - starts[at]
            values = row.index_select(0, torch.from_numpy(positions).to(row.device))
            values = values if gain == 1 else values * gain
            encoded.append({"values": values, "gaps": to_gaps(positions)})
        return encoded

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        values = parts["values"]
        flat = values.new_zeros(shape.numel())
        return flat.index_copy_(0, to_positions(parts["gaps"]), values).view(shape)

    def check(self, encoded: Encoded) -> None:
        size = encoded.shape.numel()
        count = self._count(size) if self.per_tensor else encoded.parts["values"].numel()
        encoded.expect("values", (count,), encoded.dtype)
        check_gaps(encoded.parts["gaps"], count, size)

    def check_all(self, encoded: Mapping[str, Encoded]) -> None:
        super().check_all(encoded)
        found = sum(item.parts["values"].numel() for item in encoded.values())
        if not self.per_tensor and found != (count := self._count(_total_size(encoded))):
            raise PayloadError(f"The payload has {found} values, and its ratio gives {count}.")

    def imitate_all(self, encoded: Mapping[str, Encoded]) -> dict[str, Imitation]:
        total = _total_size(encoded)
        return {
            name: self._masking(item, self._gain(item.shape.numel() if self.per_tensor else total))
            for name, item in encoded.items()
        }

    def _masking(self, encoded: Encoded, gain: float) -> Imitation:
        gains = torch.full_like(encoded.parts["values"], gain, dtype=working_dtype(encoded.dtype))
        mask = self.decode(encoded.parts | {"values": gains}, encoded.shape)
        return lambda tensor: (tensor * mask).to(tensor.dtype)


@COMPRESSORS.register("topk")
class TopK(Sparse):
    """The share `ratio` of entries that are largest in magnitude. Of equals, the first are kept.

    It sends the parts `values`, in row-major order, and `gaps`, which says how many entries are
    skipped before each. Gaps are uint8 or uint16, whichever is shorter. The dtype's largest number
    skips that many entries and marks none, so a position cannot repeat. An attacker imitates it by
    the received mask.

    Args:
        ratio: It keeps `ceil(ratio * n)` of `n` entries.
        per_tensor: Choose within each tensor, instead of over all tensors together.
    """

    def distortion(self) -> Distortion:
        return Distortion(masked=True, keeps_largest=True)

    def _choose(self, rows: list[Tensor], count: int, generator: torch.Generator) -> np.ndarray:
        sizes = np.concatenate([widened(row).cpu().numpy() for row in rows])
        np.abs(sizes, out=sizes)
        # A sample gives a floor that about twice the wanted entries pass, so few are partitioned.
        sample = sizes[::_SAMPLE_STRIDE]
        floor = _nth_largest(sample, min(len(sample), 2 * count // _SAMPLE_STRIDE + 8))
        candidates = np.flatnonzero(sizes >= floor)
        if len(candidates) < count:
            return _largest(sizes, count)
        return candidates[_largest(sizes[candidates], count)]


@COMPRESSORS.register("randk")
class RandK(Sparse):
    """A random share `ratio` of entries. `unbiased` scales them so that the mean is the update.

    It sends the same parts as `topk`. An attacker imitates it by the received mask, times any gain.

    Args:
        ratio: It keeps `k = ceil(ratio * n)` of `n` entries.
        per_tensor: Choose within each tensor, instead of over all tensors together.
        unbiased: Multiply the kept entries by `n / k`. Under error feedback, that multiplies the
            residual's expected square by `1 / ratio - 1` in each round, so a ratio of 0.5 or less
            is then refused.
    """

    unbiased: bool = False

    def distortion(self) -> Distortion:
        return Distortion(masked=True, scaled=self.unbiased)

    def _choose(self, rows: list[Tensor], count: int, generator: torch.Generator) -> np.ndarray:
        size = sum(row.numel() for row in rows)
        return np.sort(numpy_generator(generator).choice(size, count, replace=False, shuffle=False))

    def _gain(self, size: int) -> float:
        return size / self._count(size) if self.unbiased else 1.0

    def check_error_feedback(self) -> None:
        # The residual's expected square is multiplied by 1 / ratio - 1 in every round.
        if self.unbiased and self.ratio <= 0.5:
            raise SettingError(
                "error_feedback",
                "the residual of 'randk' diverges with unbiased=true and a ratio of 0.5 or less. "
                "Set unbiased=false: feedback makes up for the bias.",
            )


def _nth_largest(values: np.ndarray, rank: int) -> np.floating:
    return np.partition(values, -rank)[-rank]


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    threshold = _nth_largest(values, count)
    kept = values > threshold
    kept[np.flatnonzero(values == threshold)[: count - np.count_nonzero(kept)]] = True
    return np.flatnonzero(kept)


def _total_size(encoded: Mapping[str, Encoded]) -> int:
    return sum(item.shape.numel() for item in encoded.values())
