"""Multiply sparse features by weights. torch's own products sort the entries in every backward."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor


class SparsePattern:
    """Where a sparse matrix has entries. Their values may differ from product to product."""

    def __init__(self, matrix: sparse.csr_array, device: torch.device) -> None:
        self._matrix, self._device = matrix, device
        self._columns = as_indices(matrix.indices, device)
        self._starts = as_indices(matrix.indptr[:-1], device)

    def product(self, values: Tensor, weight: Tensor) -> Tensor:
        """The matrix with `values` as its entries, times `weight`, which gets a gradient."""
        return _Product.apply(self, values, weight)

    def times(self, values: Tensor, dense: Tensor) -> Tensor:
        rows = dense.detach().contiguous()
        return F.embedding_bag(
            self._columns, rows, self._starts, mode="sum", per_sample_weights=values
        )

    @cached_property
    def transposed(self) -> tuple["SparsePattern", Tensor]:
        """The transpose's pattern, and the order in which it takes the values."""
        matrix = self._matrix
        places = (np.arange(matrix.nnz), matrix.indices, matrix.indptr)
        flipped = sparse.csr_array(places, matrix.shape).T.tocsr()
        return SparsePattern(flipped, self._device), as_indices(flipped.data, self._device)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pattern: SparsePattern, values: Tensor, weight: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values)
        return pattern.times(values, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        (values,) = ctx.saved_tensors
        transposed, order = ctx.pattern.transposed
        return None, None, transposed.times(values.index_select(0, order), gradient)


def as_indices(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, torch.long)
