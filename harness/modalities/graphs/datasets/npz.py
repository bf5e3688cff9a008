"""A graph in a NumPy `.npz` file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ....core.cell_text import whole_number
from ....core.errors import InputError
from ....data.archives import Archive, open_archive
from ....data.dataset import DATASETS, SPLIT_NAMES, data_root
from ....data.paths import DataPath, locate
from ....tasks.task import IGNORED
from ...images.datasets.files import MAX_SET_BYTES
from ...images.datasets.npz import NumpyFile
from .labels import class_numbers
from .source import GraphDataset, RawGraph

_FEATURES = ("x", "features", "feat", "feats", "nodefeatures", "nodefeat", "attrmatrix")
_LABELS = ("y", "labels", "label", "nodelabels", "nodelabel")
_EDGES = ("edgeindex", "edges", "edgelist")
_ADJACENCY = ("adj", "adjacency", "adjmatrix")
_CLASS_NAMES = ("classes", "classnames", "labelnames")
_MARKS_OF_A_GRAPH = (*_EDGES, *_ADJACENCY, "adjindptr")


@DATASETS.register("graph-npz")
class GraphNumpyFile(GraphDataset):
    """Features, labels, edges and perhaps a split, under their usual names.

    An `.npz` file is taken for a graph if it has edges or an adjacency matrix. Nothing in it is
    unpickled. These names are known:

    - Features: `x`, `features`, `node_features` or `attr_matrix`, or a CSR matrix as `attr_data`,
      `attr_indices`, `attr_indptr` and `attr_shape`.
    - Labels: `y`, `labels` or `node_labels`, as numbers, text or one-hot rows, and perhaps
      `class_names`.
    - Edges: `edge_index` or `edges` of the shape 2 x E or E x 2, a dense `adj`, or a CSR matrix as
      `adj_data` and so on.
    - Split: `train_mask`, `val_mask` and `test_mask`, or node numbers as `idx_train` and so on. Of
      several splits in one array, the first is used.

    `GraphDataset` describes `normalise` and `labels`, and how a graph is federated.

    Args:
        path: The file. A relative one is looked for here, then in the data folder.
        directed: Keep each edge's direction. Otherwise it runs both ways.
    """

    path: DataPath
    directed: bool = False

    @classmethod
    def recognise(cls, value: Any) -> "GraphNumpyFile | None":
        if NumpyFile.recognise(value) is None:
            return None
        try:
            with open_archive(locate(Path(value), data_root())) as archive:
                is_graph = bool(archive.named(_MARKS_OF_A_GRAPH))
        except InputError:
            return None
        return cls(path=value) if is_graph else None

    def read(self, root: Path) -> RawGraph:
        with open_archive(locate(self.path, root)) as archive:
            features = _features(archive)
            count = len(features)
            labels, names = _labels(archive, count)
            edges, splits = _edges(archive, count), _splits(archive, count)
        return RawGraph(features, edges, labels, names, splits, self.directed)


def _find(archive: Archive, keys: Sequence[str]) -> tuple[str, np.ndarray] | None:
    """The one array that has any of `keys`, after its name in the file."""
    names = archive.named(keys)
    if len(names) > 1:
        raise InputError(f"The arrays {names[0]!r} and {names[1]!r} mean the same. Keep one.")
    return (names[0], archive.read(*names)[0]) if names else None


def _require(archive: Archive, keys: Sequence[str], what: str) -> tuple[str, np.ndarray]:
    if found := _find(archive, keys):
        return found
    raise InputError(f"None of its arrays ({', '.join(archive.names)}) holds {what}.")


def _csr_matrix(archive: Archive, prefix: str) -> sparse.csr_array:
    """The sparse matrix that is stored as four arrays."""
    data, indices, indptr, shape = (
        _require(archive, [prefix + part], f"{prefix}_{part}")[1]
        for part in ("data", "indices", "indptr", "shape")
    )
    if any(part.dtype.kind not in "ui" for part in (indices, indptr, shape)):
        raise InputError(f"The indices and the shape of {prefix}_* must be whole numbers.")
    try:
        matrix = sparse.csr_array((data, indices, indptr), tuple(shape))
        matrix.check_format()
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"The arrays {prefix}_* are no CSR matrix: {error}.") from None
    return matrix


def _features(archive: Archive) -> np.ndarray:
    if archive.named(["attrindptr"]):
        matrix = _csr_matrix(archive, "attr")
        if 4 * np.prod(matrix.shape, dtype=float) > MAX_SET_BYTES:
            raise InputError(f"Its features would fill over {MAX_SET_BYTES // 2**30} GiB.")
        key, values = "attr_data", matrix.toarray()
    else:
        key, values = _require(archive, _FEATURES, "the features, as x or features would")
    if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
        raise InputError(f"{key!r} must be a row of numbers for each node, not {_kind(values)}.")
    with np.errstate(over="ignore"):
        features = values.astype(np.float32)
    if not np.isfinite(features).all():
        node, column = np.argwhere(~np.isfinite(features))[0]
        raise InputError(f"Feature {column} of node {node} is {values[node, column]}.")
    return features


def _labels(archive: Archive, count: int) -> tuple[np.ndarray, list[str]]:
    key, values = _require(archive, _LABELS, "the labels, as y or labels would")
    if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "buif":
        if not np.isin(values, (0, 1)).all() or (values.sum(1) > 1).any():
            raise InputError(f"{key!r} has several columns, but is not one-hot.")
        values = np.where(values.any(1), values.argmax(1), IGNORED)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "buifSU":
        raise InputError(f"{key!r} must be a label for each of {count} nodes, not {_kind(values)}.")
    labels, names = class_numbers(_texts(values))
    listed, numbers = _find(archive, _CLASS_NAMES), [whole_number(name) for name in names]
    if listed is None or None in numbers:
        return labels, names
    titles = dict(enumerate(_texts(listed[1])))
    if unnamed := [number for number in numbers if number not in titles]:
        raise InputError(f"{listed[0]!r} has no name for the label {unnamed[0]}.")
    return labels, [titles[int(name)] for name in names]


def _edges(archive: Archive, count: int) -> np.ndarray:
    if found := _find(archive, _EDGES):
        key, pairs = found
        if not pairs.size:
            return np.empty((2, 0), dtype=np.int64)
        if pairs.ndim != 2 or 2 not in pairs.shape:
            raise InputError(f"{key!r} must be 2 x edges or edges x 2, not {_kind(pairs)}.")
        # Two edges fit both layouts, so the name decides.
        upright = "index" in key.lower() if pairs.shape == (2, 2) else len(pairs) == 2
        return _node_numbers(key, pairs.T if upright else pairs, count).T
    matrix: Any
    if archive.named(["adjindptr"]):
        key, matrix = "adj_data", _csr_matrix(archive, "adj")
    else:
        key, matrix = _require(archive, _ADJACENCY, "the edges, as edge_index, edges or adj would")
    if matrix.shape != (count, count) or matrix.dtype.kind not in "buif":
        raise InputError(f"{key!r} must be {count} x {count} numbers, not {_kind(matrix)}.")
    if not np.isfinite(matrix.sum(dtype=np.float64)):
        raise InputError(f"{key!r} holds a value that is not finite.")
    return np.stack(matrix.nonzero())


def _splits(archive: Archive, count: int) -> dict[str, np.ndarray]:
    masks = {}
    for split, words in SPLIT_NAMES.items():
        kinds = ("mask", "masks", "idx", "index", "indices", "nodes")
        found = _find(archive, [name for w in words for k in kinds for name in (w + k, k + w)])
        if found is None:
            continue
        key, values = found
        # A 0 or 1 for every node is a mask, whatever its name.
        is_mask = values.dtype.kind == "b" or (
            values.dtype.kind in "uif"
            and values.size == count > 2
            and np.isin(values, (0, 1)).all()
        )
        if "mask" not in key.lower() and not is_mask:
            masks[split] = np.isin(np.arange(count), _node_numbers(key, values.ravel(), count))
            continue
        if values.ndim == 2 and values.size:
            values = values[0] if values.shape[1] == count else values[:, 0]
        if values.shape != (count,) or values.dtype.kind not in "buif" or set(values) - {0, 1}:
            raise InputError(f"{key!r} must be true or false for each of {count} nodes.")
        masks[split] = values.astype(bool)
    return masks


def _node_numbers(key: str, values: np.ndarray, count: int) -> np.ndarray:
    if values.dtype.kind not in "uif":
        raise InputError(f"{key!r} must hold node numbers, not {_kind(values)}.")
    known = (values >= 0) & (values < count) & (values == values.round())
    if not known.all():
        place = np.argwhere(~known)[0]
        raise InputError(
            f"Entry {place[0]} of {key!r} names the node {values[tuple(place)]}, and the nodes "
            f"are numbered from 0 to {count - 1}."
        )
    return values.astype(np.int64)


def _texts(values: np.ndarray) -> list[str]:
    items = values.ravel().tolist()
    return [x.decode(errors="backslashreplace") if isinstance(x, bytes) else str(x) for x in items]


def _kind(values: Any) -> str:
    return f"{values.dtype} of shape {values.shape}"
