"""Divide by a matrix of second moments, however wide it is."""

import torch
from torch import Tensor


class Moments:
    """`rows^T rows`, plus `damping` times its mean eigenvalue on the diagonal.

    `rows` has the shape (groups, count, width), and each group has a matrix of its own. With fewer
    rows than the width, Woodbury's identity keeps that matrix from ever being formed.
    """

    def __init__(self, rows: Tensor, damping: float) -> None:
        count, width = rows.shape[1:]
        size = torch.linalg.matrix_norm(rows, keepdim=True)
        rows = rows * (width / damping) ** 0.5 / size.where(size > 0, 1)
        is_wide = count < width
        gram = (rows @ rows.mT if is_wide else rows.mT @ rows).double()
        # The ridge is 1, and must stay above the rounding of the largest eigenvalue.
        rounding = torch.finfo(rows.dtype).eps * width / damping
        gram.diagonal(dim1=1, dim2=2).add_(max(1.0, 4 * rounding))
        factor = torch.linalg.cholesky(gram)
        self._is_wide = is_wide
        if is_wide:
            self._matrix = torch.linalg.solve_triangular(factor.to(rows), rows, upper=False)
        else:
            self._matrix = torch.cholesky_inverse(factor).to(rows)

    def solve(self, rows: Tensor) -> Tensor:
        """Rows of the shape (groups, ..., width) times the inverse, up to a constant factor."""
        flat = rows.flatten(1, -2).to(self._matrix)
        solved = (
            flat - flat @ self._matrix.mT @ self._matrix if self._is_wide else flat @ self._matrix
        )
        return solved.reshape(rows.shape)
