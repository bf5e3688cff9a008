import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from harness import GATClassifier

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)")

STREAM = np.random.default_rng(0)
X = STREAM.normal(size=(12, 4)).astype(np.float32)
Y = np.array([0, 1, 2, -1] * 3)
ADJ = (STREAM.random((12, 12)) < 0.2) * STREAM.uniform(1, 2, (12, 12))
EDGES = np.stack(ADJ.nonzero())
NAMES = ["B", "NK", "T"]


def fitted(X=X, y=Y, adj=ADJ):
    return GATClassifier(2, 2, epochs=2, random_state=0).fit(X, y, adj)


def assert_same_fit(X_form=X, y=Y, adj=ADJ):
    probabilities = fitted(X_form, y, adj).predict_proba(X_form, adj)
    np.testing.assert_array_equal(probabilities, fitted().predict_proba(X, EDGES))


def with_stored_zeros(dense):
    return sparse.coo_array((dense.ravel(), np.indices(dense.shape).reshape(2, -1)))


FORMATS = ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"]
GRAPHS = {
    **{name: sparse.coo_array(ADJ).asformat(name) for name in FORMATS},
    "csr_matrix": sparse.csr_matrix(ADJ),
    "stored zeros": with_stored_zeros(ADJ),
    "bool": ADJ > 0,
    "frame": pd.DataFrame(ADJ),
    "tensor": torch.tensor(ADJ),
    "torch coo": torch.tensor(ADJ).to_sparse(),
    "edge tensor": torch.tensor(EDGES),
    "edge lists": EDGES.tolist(),
    "repeated and reordered edges": np.tile(EDGES.astype(np.uint16), 2)[:, ::-1],
}


@pytest.mark.parametrize("form", GRAPHS)
def test_every_form_of_a_directed_graph_gives_the_same_fit(form):
    assert_same_fit(adj=GRAPHS[form])


def test_torch_csr_graph():
    assert_same_fit(adj=torch.tensor(ADJ).to_sparse_csr())


@pytest.mark.parametrize("weighted", [False, True])
def test_torch_sparse_graph(weighted):
    torch_sparse = pytest.importorskip("torch_sparse", reason="needs the extra 'sparse'")
    assert_same_fit(adj=torch_sparse.SparseTensor.from_dense(torch.tensor(ADJ), weighted))


@pytest.mark.parametrize(
    "form",
    [
        sparse.csc_matrix,
        lambda x: sparse.csr_matrix(x).todense(),
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: pd.DataFrame(x, columns=list("abcd")),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).to_sparse(),
    ],
)
def test_every_form_of_features_gives_the_same_fit(form):
    assert_same_fit(X_form=form(X))


def test_mostly_zero_features_fit_alike_and_are_not_changed():
    words = (np.eye(12, 30) + np.eye(12, 30, 7)).astype(np.float32)
    stored = with_stored_zeros(words).tocsr()
    expected = fitted(words).predict_proba(words, ADJ)
    np.testing.assert_array_equal(fitted(stored).predict_proba(stored, ADJ), expected)
    assert stored.nnz == words.size


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        ([*NAMES, None] * 3, NAMES),
        ([*NAMES, float("nan")] * 3, NAMES),
        ([*NAMES, -1] * 3, NAMES),
        (np.array([*NAMES, -1] * 3), NAMES),
        (np.array([*NAMES, ""] * 3), NAMES),
        (np.array([*NAMES, np.nan] * 3), NAMES),
        ([*NAMES, str(pd.NA)] * 3, NAMES),
        (np.where(Y < 0, -100, Y), [0, 1, 2]),
        (pd.Categorical([*NAMES, None] * 3, categories=["unused", *NAMES]), NAMES),
        (pd.Series([*NAMES, pd.NA] * 3, dtype="string"), NAMES),
        (pd.Series([5, 7, 9, None] * 3, dtype="Int64"), [5, 7, 9]),
        (pd.Series(pd.Categorical([5, 7, 9, None] * 3)), [5, 7, 9]),
        (np.array([5, 7, 9, np.nan] * 3), [5.0, 7.0, 9.0]),
        (np.ma.masked_equal([5, 7, 9, 0] * 3, 0), [5, 7, 9]),
        (torch.tensor(Y), [0, 1, 2]),
    ],
)
def test_every_form_of_labels_gives_the_same_fit(y, classes):
    classifier, reference = fitted(y=y), fitted()
    assert repr(classifier.classes_.tolist()) == repr(classes)
    assert classifier.predict(X, ADJ).tolist() == [classes[i] for i in reference.predict(X, ADJ)]
    assert classifier.history_ == reference.history_
    assert classifier.score(X, y, ADJ) == np.mean((reference.predict(X, ADJ) == Y)[Y >= 0])


def spoilt(array, value):
    array = array.copy()
    array[5, 2] = value
    return array


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"X": spoilt(X, np.nan)}, "X contains NaN in row 5, column 2"),
        ({"X": sparse.csr_array(spoilt(X, np.inf))}, "infinity.* row 5, column 2"),
        ({"X": X[:8], "y": Y[:8], "adj": sparse.csr_array(ADJ[:8])}, "square.* 8 x 12.*OnGraph"),
        ({"adj": ADJ[:8, :8]}, "adj has 8 nodes, but X has 12 rows"),
        ({"adj": EDGES.T}, "pass its transpose"),
        ({"adj": [[0, 1], [2, 12]]}, "Edge 1 goes from node 1 to node 12"),
        ({"adj": EDGES / 2}, "integers"),
        ({"adj": spoilt(ADJ, np.nan)}, "adj contains NaN"),
        ({"adj": "graph.npz"}, "not a str"),
        ({"y": Y[:5]}, "5 labels for 12 nodes"),
        ({"y": [-1] * 12}, "no labelled node"),
        ({"y": [1, -1] * 6}, "one class"),
        ({"y": ["a", 1] * 6}, "mixes strings"),
        ({"y": X[:, 0]}, "continuous"),
    ],
)
def test_bad_input_names_its_cause(inputs, message):
    with pytest.raises(ValueError, match=message):
        fitted(**inputs)


@pytest.mark.parametrize("columns", [list("abcd"), [7157, 672, 675, 1956]])
def test_columns_in_another_order_are_refused(columns):
    frame = pd.DataFrame(X, columns=columns)
    with pytest.raises(ValueError, match=r"(same|another) order"):
        fitted(frame).predict(frame[columns[::-1]], ADJ)


def test_labels_in_another_order_than_the_named_rows_are_refused():
    cells = [f"cell {number}" for number in range(12)]
    frame, labels = pd.DataFrame(X, index=cells), pd.Series(Y, index=cells)
    with pytest.raises(ValueError, match=r"y\.loc\[X\.index\]"):
        fitted(frame, labels.sort_index())
    with pytest.raises(ValueError, match="another order"):
        fitted(frame, labels).score(frame, labels.sort_index(), ADJ)
    assert_same_fit(frame, labels.sort_index().loc[frame.index])


@pytest.mark.filterwarnings("error:adj")
def test_a_graph_that_may_be_misread_warns():
    pair, classifier = X[:2], fitted()
    joined = classifier.predict_proba(pair, [[0, 1], [1, 0]])
    with pytest.warns(UserWarning, match="2 x 2 matrix"):
        apart = classifier.predict_proba(pair, np.array([[1, 0], [0, 1]]))
    np.testing.assert_array_equal(apart, classifier.predict_proba(pair, sparse.eye_array(2)))
    assert not np.array_equal(apart, joined)
    with pytest.warns(UserWarning, match="joins every pair"):
        classifier.predict(X, np.corrcoef(X))
    classifier.predict(X, np.ones((12, 12)))
