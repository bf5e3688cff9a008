"""Cross-validation on a given graph."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from ....core.errors import InputError
from .arrays import accuracy, read_labels, read_nodes
from .classifier import GATClassifier


class OnGraph(ClassifierMixin, BaseEstimator):
    """A classifier whose samples are the node numbers of one graph.

    scikit-learn's tools then split the labels and leave the graph whole: a fit sees every node's
    features and edges, and the labels of its own nodes alone.

    Args:
        classifier: A `GATClassifier`. Search its settings as `classifier__heads` and so on.
        features: A row for every node of the graph.
        adj: The graph, as `GATClassifier.fit` takes it.

    Examples:
        >>> from sklearn.model_selection import cross_val_score
        >>> X, y = np.eye(2).repeat(4, axis=0), np.arange(2).repeat(4)
        >>> model = OnGraph(GATClassifier(epochs=20, random_state=0), X, adj=y[:, None] == y)
        >>> cross_val_score(model, np.arange(8), y, cv=2).tolist()
        [1.0, 1.0]
    """

    def __init__(self, classifier: GATClassifier, features: Any, adj: Any) -> None:
        self.classifier = classifier
        self.features = features
        self.adj = adj

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a copy of the classifier, with the labels `y` for the node numbers `X`."""
        nodes = self._nodes(X)
        known, labels = read_labels(y, len(nodes))
        if len(known) < len(nodes):
            warnings.warn(
                "X holds unlabelled nodes, which scikit-learn's scorers count as a class of their "
                "own. Pass the labelled nodes alone: the others stay in the graph.",
                stacklevel=2,
            )
        self.classes_, classes = np.unique(labels, return_inverse=True)
        all_classes = np.full(np.shape(self.features)[0], -1)
        all_classes[nodes[known]] = classes
        if (all_classes[nodes[known]] != classes).any():
            raise InputError("y gives one node two different labels.")
        self.classifier_ = clone(self.classifier).fit(self.features, all_classes, self.adj)
        self._probabilities = self.classifier_.predict_proba(self.features, self.adj)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The class probabilities of the nodes whose numbers are `X`."""
        check_is_fitted(self, "_probabilities")
        return self._probabilities[self._nodes(X)]

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each node whose number is in `X`."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any) -> float:
        """The accuracy on those of the nodes that `y` labels."""
        predicted = self.predict(X)
        known, labels = read_labels(y, len(predicted))
        return accuracy(labels, predicted[known])

    def __sklearn_clone__(self) -> Self:
        # The default would copy the graph for every fold.
        return type(self)(clone(self.classifier), self.features, self.adj)

    def _nodes(self, X: Any) -> np.ndarray:
        nodes = np.asarray(X)
        nodes = nodes[:, 0] if nodes.shape[1:] == (1,) else nodes
        return read_nodes("X", nodes, np.shape(self.features)[0])
