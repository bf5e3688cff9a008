"""Read features, labels and sets of nodes in any of their usual forms."""

from typing import Any, TypeAlias

import numpy as np
import torch
from scipy import sparse
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import normalize
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import column_or_1d, validate_data

from ....core.errors import InputError

Features: TypeAlias = np.ndarray | sparse.csr_array

SPARSE_BELOW = 0.2
# -100 is what PyTorch's losses ignore. The texts are what `astype(str)` makes of a gap.
_UNLABELLED_NUMBERS = (-1, -100)
_UNLABELLED_TEXTS = frozenset(["", "-1", "-1.0", "-100", "nan", "NaN", "<NA>"])


def from_torch(value: Any) -> Any:
    """A torch or torch-sparse tensor as NumPy's or SciPy's equivalent. Anything else passes."""
    if hasattr(value, "to_torch_sparse_coo_tensor"):
        value = value.to_torch_sparse_coo_tensor()
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    if value.dtype in (torch.float16, torch.bfloat16):
        value = value.float()
    if value.layout == torch.strided:
        return value.numpy()
    value = value.to_sparse_coo().coalesce()
    if value.dense_dim():
        return value.to_dense().numpy()
    return sparse.coo_array((value.values().numpy(), tuple(value.indices().numpy())), value.shape)


def read_features(estimator: Any, X: Any, *, reset: bool) -> Features:
    """X in float32. Its share of zeros, not its form, decides whether it is held sparse."""
    features = validate_data(
        estimator,
        np.asarray(X) if isinstance(X, np.matrix) else from_torch(X),
        reset=reset,
        accept_sparse="csr",
        dtype=np.float32,
        ensure_all_finite=False,
    )
    _check_column_order(estimator, X, reset)
    if sparse.issparse(features):
        features = sparse.csr_array(features, copy=True)
        features.sum_duplicates()
        features.eliminate_zeros()
    _require_finite(features)
    filled = features.nnz if sparse.issparse(features) else np.count_nonzero(features)
    if filled < SPARSE_BELOW * features.shape[0] * features.shape[1]:
        return sparse.csr_array(features)
    # torch cannot share memory that is read-only or runs backwards.
    return np.require(
        features.toarray() if sparse.issparse(features) else features, None, ["C", "W"]
    )


def _check_column_order(estimator: Any, X: Any, reset: bool) -> None:
    """scikit-learn checks names that are strings, and genes or words may go by number."""
    columns = list(X.columns) if hasattr(X, "iloc") else []
    if reset:
        estimator._columns = columns
    elif columns != estimator._columns and set(columns) == set(estimator._columns):
        raise InputError("X has the columns of the fit in another order. Put them in that order.")


def _require_finite(features: Any) -> None:
    if np.isfinite(features.data if sparse.issparse(features) else features).all():
        return
    entries = sparse.coo_array(features)
    first = np.flatnonzero(~np.isfinite(entries.data))[0]
    fault = "NaN" if np.isnan(entries.data[first]) else "infinity, or a value beyond float32,"
    raise InputError(
        f"X contains {fault} in row {entries.row[first]}, column {entries.col[first]}."
    )


def looks_like_counts(features: Features) -> bool:
    return not isinstance(features, np.ndarray) and bool((features.data >= 0).all())


def unit_rows(features: Features) -> Features:
    """A copy whose rows have the length 1, but for those that are all zeros."""
    rows = normalize(features)
    return sparse.csr_array(rows) if sparse.issparse(rows) else rows


def read_labels(y: Any, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """The labelled nodes and their labels."""
    if y is None:
        raise InputError("The classifier requires y to be passed, but the target y is None.")
    labels = _as_array(y)
    if labels.ndim != 1:
        labels = column_or_1d(labels, warn=True)
    if len(labels) != num_nodes:
        raise InputError(
            f"y has {len(labels)} labels for {num_nodes} nodes. Give an unlabelled node -1."
        )
    if labels.dtype.kind in "OUT":
        unlabelled = np.fromiter(map(_is_missing, labels.tolist()), bool, len(labels))
    else:
        unlabelled = (labels != labels) | np.isin(labels, _UNLABELLED_NUMBERS)
    nodes = np.flatnonzero(~unlabelled)
    if not len(nodes):
        raise InputError("y has no labelled node: every label is -1, NaN or missing.")
    labels = labels[nodes]
    if labels.dtype == object:
        are_text = {isinstance(label, str) for label in labels}
        if len(are_text) == 2:
            raise InputError("y mixes strings with other labels. Use one kind.")
        if are_text == {False}:
            labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and np.isinf(labels).any():
        raise InputError("y contains infinity.")
    check_classification_targets(labels)
    return nodes, labels


def accuracy(labels: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None = None) -> float:
    unique_labels(labels, predicted)  # Refuses strings beside numbers; scikit-learn 1.6 scores 0.
    return float(accuracy_score(labels, predicted, sample_weight=weights))


def check_aligned(X: Any, y: Any) -> None:
    """Refuse labels whose index names the rows of X in another order, since rows pair by place."""
    if not (hasattr(X, "iloc") and hasattr(y, "iloc")):
        return
    rows, labels = X.index, y.index
    # Plain row numbers may be left over from a shuffle, with one of the two indices reset.
    if not rows.equals(labels) and rows.dtype.kind not in "iu" and set(rows) == set(labels):
        raise InputError("y has the index of X in another order. Pass y.loc[X.index].")


def _as_array(y: Any) -> np.ndarray:
    y = from_torch(y)
    if np.ma.isMaskedArray(y):
        return np.array(y.tolist(), dtype=object)
    # NumPy would turn a NaN among strings into "nan", and integers beside a gap into floats.
    has_gaps = hasattr(y, "isna") and np.any(y.isna())
    if has_gaps or isinstance(y, list | tuple):
        return np.asarray(y.astype(object) if has_gaps else y, dtype=object)
    return np.asarray(y)


def _is_missing(label: Any) -> bool:
    if isinstance(label, str):
        return label in _UNLABELLED_TEXTS
    try:
        return label is None or bool(label != label) or label in _UNLABELLED_NUMBERS
    except TypeError:  # pandas' NA is neither equal nor unequal to anything.
        return True


def read_nodes(name: str, nodes: Any, num_nodes: int) -> np.ndarray:
    """Node numbers, from themselves or from a mask."""
    nodes = np.asarray(from_torch(nodes))
    # Of three nodes or more, a 0 or a 1 for each is a mask: as numbers, they would repeat.
    may_be_mask = nodes.shape == (num_nodes,) and (nodes.dtype == bool or num_nodes > 2)
    if may_be_mask and np.isin(nodes, (0, 1)).all():
        nodes = np.flatnonzero(nodes)
    if not nodes.size:
        raise InputError(f"{name} holds no node.")
    if nodes.ndim != 1 or nodes.dtype.kind not in "iu":
        raise InputError(f"{name} must be a list of node numbers or a mask of {num_nodes} nodes.")
    if nodes.min() < 0 or nodes.max() >= num_nodes:
        raise InputError(f"{name} has a node that is not between 0 and {num_nodes - 1}.")
    return nodes
