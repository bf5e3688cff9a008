"""Each matrix as the product of two thin ones."""

import torch
from pydantic import PositiveInt
from torch import Tensor

from meta import Params

from ...privacy.distortion import Distortion
from ..compressor import COMPRESSORS, Compressor, Imitation
from ..parts import Encoded
from .numerics import numpy_generator, widened, working_dtype


@COMPRESSORS.register("lowrank")
class LowRank(Compressor):
    """Projects each matrix onto `rank` directions that power iteration finds from a random start.

    A tensor is a matrix of its first dimension by the rest. One with fewer than two dimensions,
    or whose factors would be no smaller than itself, travels as it is.

    It sends the parts `basis` (rows by rank, orthonormal) and `coefficients` (rank by columns), in
    float64 for a float64 tensor and otherwise in float32. An attacker imitates it by projecting
    onto the received basis.

    Args:
        rank: How many directions.
        iterations: More of them come closer to the truncated SVD.
    """

    rank: PositiveInt = 4
    iterations: PositiveInt = 3

    compression_param_names = ("basis", "coefficients")

    def distortion(self) -> Distortion:
        return Distortion(projected=True)

    def encode(self, tensor: Tensor, generator: torch.Generator) -> Params | None:
        if tensor.dim() < 2:
            return None
        matrix = widened(tensor).flatten(1).contiguous()  # The layout changes the rounding.
        factor_bytes = self.rank * sum(matrix.shape) * matrix.itemsize
        if factor_bytes >= tensor.numel() * tensor.itemsize:
            return None
        # Powers of very large or very small entries would leave the range of floats.
        largest = matrix.abs().max()
        unit = matrix / largest.where(largest > 0, 1)
        start = numpy_generator(generator).standard_normal((matrix.shape[1], self.rank))
        basis = _orthonormal(unit @ torch.from_numpy(start).to(unit))
        for _ in range(self.iterations - 1):
            basis = _orthonormal(unit @ _orthonormal(unit.T @ basis))
        return {"basis": basis, "coefficients": basis.T @ matrix}

    def decode(self, parts: Params, shape: torch.Size) -> Tensor:
        return (parts["basis"] @ parts["coefficients"]).view(shape)

    def check(self, encoded: Encoded) -> None:
        shape, dtype = encoded.shape, working_dtype(encoded.dtype)
        encoded.expect("basis", (*shape[:1], self.rank), dtype)
        encoded.expect("coefficients", (self.rank, shape[1:].numel()), dtype)

    def imitate(self, encoded: Encoded) -> Imitation:
        basis = encoded.parts["basis"]

        def project(tensor: Tensor) -> Tensor:
            coefficients = basis.T @ tensor.flatten(1).to(basis.dtype)
            return (basis @ coefficients).view(tensor.shape).to(tensor.dtype)

        return project


def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q
