import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_val_score
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from harness import GATClassifier, OnGraph

X, Y = make_blobs(60, n_features=4, centers=3, random_state=0)
UNMET = {"check_classifiers_classes": "It uses -1 as a class, and -1 marks an unlabelled node."}


def quick(**settings):
    defaults = {"epochs": 8, "learning_rate": 0.1, "dropout": 0, "feature_dropout": 0}
    return GATClassifier(4, 2, **defaults | {"random_state": 0} | settings)


@parametrize_with_checks([quick()], expected_failed_checks=lambda _: UNMET)
def test_estimator_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("features", [X, sparse.random_array((60, 200), density=0.15, rng=0)])
def test_without_adj_the_graph_is_scikit_learns_knn_graph(features):
    adj, classifier = kneighbors_graph(features, 10).T, quick(normalize=False)
    expected = classifier.fit(features, Y, adj).predict_proba(features, adj)
    np.testing.assert_allclose(classifier.fit(features, Y).predict_proba(features), expected, 1e-4)


def test_new_row_attends_to_its_nearest_training_rows():
    classifier = quick(n_neighbors=3).fit(X[:59], Y[:59])
    adj = np.pad(kneighbors_graph(X[:59], 3).T.toarray(), (0, 1))
    adj[np.linalg.norm(X[:59] - X[59], axis=1).argsort()[:3], 59] = 1
    expected = classifier.predict_proba(X, adj)[59:]
    np.testing.assert_allclose(classifier.predict_proba(X[59:]), expected, 1e-4)


def test_forgetting_adj_after_a_fit_with_it_warns():
    adj = kneighbors_graph(X, 10).T
    classifier = quick().fit(X, Y, adj)
    with pytest.warns(UserWarning, match="fitted with adj"):
        np.testing.assert_array_equal(classifier.predict_proba(X), classifier.predict_proba(X, adj))


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), quick())
    search = GridSearchCV(pipeline, {"gatclassifier__learning_rate": [1e-9, 0.1]}, cv=2)
    search.fit(X, np.array(["a", "b", "c"])[Y])
    assert search.best_params_ == {"gatclassifier__learning_rate": 0.1}
    assert search.best_score_ > 0.9


def test_slicing_a_given_graph_is_refused():
    with pytest.raises(ValueError, match="slices rows only"):
        cross_val_score(quick(), X, Y, params={"adj": kneighbors_graph(X, 3)}, error_score="raise")


def test_on_graph_hides_the_labels_of_the_test_fold_and_nothing_else():
    adj, folds = kneighbors_graph(X, 3), KFold(2)
    model = OnGraph(quick(), X, adj)
    predicted = cross_val_predict(model, np.arange(60), Y, cv=folds, method="predict_proba")
    for _, test in folds.split(X):
        hidden = Y.copy()
        hidden[test] = -1
        expected = quick().fit(X, hidden, adj).predict_proba(X, adj)
        np.testing.assert_array_equal(predicted[test], expected[test])


def test_grid_search_on_a_given_graph():
    model = OnGraph(quick(), X, kneighbors_graph(X, 3).T)
    nodes = np.arange(0, 60, 2)
    search = GridSearchCV(model, {"classifier__learning_rate": [1e-9, 0.1]}, cv=2)
    search.fit(nodes[:, None], np.array(["a", "b", "c"])[Y[nodes]])
    assert search.best_params_ == {"classifier__learning_rate": 0.1}
    assert search.score(nodes + 1, np.array(["a", "b", "c"])[Y[nodes + 1]]) > 0.9


def test_on_graph_does_not_score_what_cannot_be_compared():
    model, nodes = OnGraph(quick(), X, kneighbors_graph(X, 3)), np.arange(60)
    with pytest.warns(UserWarning, match="unlabelled nodes"):
        model.fit(nodes, np.where(nodes < 50, Y, -1))
    with pytest.raises(ValueError, match="string and number"):
        model.score(nodes, Y.astype(str))
