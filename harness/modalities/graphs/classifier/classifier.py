"""The GAT as a scikit-learn classifier."""

import secrets
import warnings
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ....core.errors import InputError
from ....core.randomness import numpy_stream
from .adjacency import read_adjacency
from .arrays import (
    accuracy,
    check_aligned,
    from_torch,
    looks_like_counts,
    read_features,
    read_labels,
    read_nodes,
    unit_rows,
)
from .fitting import FitSettings, Fitting
from .neighbours import NeighbourGraph
from .receptive_field import ReceptiveField

NEIGHBOURS = 10


class GATClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier for the nodes of a graph, by a graph attention network.

    The defaults suit few labels and many redundant features, as in Cora. With few features or many
    labels, lower both dropouts. Training computes only the two hops that reach the labelled nodes,
    and holds features sparse if over 80% are zeros. The same `random_state` gives the same fit on
    the same CPU and thread count, though perhaps not on a GPU. The global generators of Python,
    NumPy and torch are left alone.

    **Large graphs.** With several `parts`, it trains on `ClusterBatches`. An epoch is then many
    steps, so lower `epochs`. Edges between batches are dropped in training. On a graph with no good
    cut that is most of them, so raise `parts_per_batch` or lower `parts`. Prediction works a layer
    at a time with all of each node's incoming edges, so it always equals the result on the whole
    graph. The graph and its features must fit in memory, and prediction also holds a few hidden
    states for each node on the device.

    **Without a graph.** Without `adj`, `fit` builds a Euclidean nearest-neighbour graph and keeps
    the training rows. `predict` lets each new row attend to its nearest training rows, so no row's
    result depends on the others that are predicted with it, and scikit-learn's tools work as usual.
    The search is exact, and slow for hundreds of thousands of wide rows. To cross-validate on a
    given graph, use `OnGraph`.

    A node has one label, and edge weights and features are not used. scikit-learn's own scorers,
    such as "f1_macro", count -1 as a class, so give them labelled rows alone. The classifier passes
    scikit-learn's estimator checks except `check_classifiers_classes`, which uses -1 as a class.

    Args:
        hidden: Units of one head in the first layer.
        heads: Attention heads of each layer.
        negative_slope: Of the leaky ReLU on attention scores.
        dropout: The share of attention weights dropped in training.
        feature_dropout: The share of each layer's inputs dropped in training.
        normalize: Give each row of X the length 1. By default, only if X looks like counts: mostly
            zeros, and nothing negative.
        rescale: Multiply X by one number in training, so that its unit does not matter.
        optimizer: Any name that `build_optimizer` knows.
        learning_rate: By default ten times the factory's, which is 0.01 for Adam.
        weight_decay: By default 0.001, if the optimizer has decay.
        optimizer_options: Further fields of `OptimizerConfig`, such as `sgd_momentum`.
        max_grad_norm: Clip each step's gradient to this length.
        epochs: Passes over the graph, at most.
        parts: METIS parts for cluster batches; 1 trains on the whole graph. By default 1 up to
            500,000 edges, and one for every 50,000 edges beyond.
        parts_per_batch: By default a quarter of the parts, and at most 4.
        recursive: Partition by recursive bisection instead of k ways at once.
        cache_dir: A folder that keeps partitions between fits with the same `random_state`.
        validation_fraction: The share of each class's labels that is held out to choose the epoch.
        patience: Stop after this many epochs without a lower validation loss.
        n_neighbors: Of the kNN graph that is built when no `adj` is given.
        random_state: An integer, a NumPy generator, or None for a different fit each time.
        device: Where to train and predict.
        verbose: Print a line an epoch.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        history_: A dict for each epoch, with `epoch`, the `loss` and `accuracy` under dropout, and
            any `validation_loss` and `validation_accuracy`.
        best_epoch_: The epoch whose weights were kept, counted from 1.
        normalized_: Whether rows are given the length 1.
        model_: The fitted `GAT`, in eval mode. It reads X as given, or its rows of length 1.

    Examples:
        >>> X = [[1, 0], [1, 0], [0, 1], [0, 1]]
        >>> edges = [[0, 1, 2, 3], [1, 0, 3, 2]]
        >>> classifier = GATClassifier(epochs=20, random_state=0)
        >>> classifier.fit(X, ["a", None, "b", None], edges).predict(X, edges).tolist()
        ['a', 'a', 'b', 'b']
    """

    def __init__(
        self,
        hidden: int = 8,
        heads: int = 8,
        *,
        negative_slope: float = 0.2,
        dropout: float = 0.6,
        feature_dropout: float = 0.8,
        normalize: bool | None = None,
        rescale: bool = True,
        optimizer: str = "adam",
        learning_rate: float | None = None,
        weight_decay: float | None = None,
        optimizer_options: dict[str, Any] | None = None,
        max_grad_norm: float | None = None,
        epochs: int = 200,
        parts: int | None = None,
        parts_per_batch: int | None = None,
        recursive: bool = False,
        cache_dir: str | Path | None = None,
        validation_fraction: float = 0.0,
        patience: int | None = None,
        n_neighbors: int = NEIGHBOURS,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        device: str | torch.device = "cpu",
        verbose: bool = False,
    ) -> None:
        self.hidden = hidden
        self.heads = heads
        self.negative_slope = negative_slope
        self.dropout = dropout
        self.feature_dropout = feature_dropout
        self.normalize = normalize
        self.rescale = rescale
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.optimizer_options = optimizer_options
        self.max_grad_norm = max_grad_norm
        self.epochs = epochs
        self.parts = parts
        self.parts_per_batch = parts_per_batch
        self.recursive = recursive
        self.cache_dir = cache_dir
        self.validation_fraction = validation_fraction
        self.patience = patience
        self.n_neighbors = n_neighbors
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(self, X: Any, y: Any, adj: Any = None, *, validation: Any = None) -> Self:
        """Train from fresh weights.

        The rows of `X`, `y` and `adj` pair by position. A `y` whose pandas index holds the row
        names of `X` in another order is refused.

        Args:
            X: A row of features for each node, as an array, a SciPy sparse matrix, a DataFrame or a
                tensor. NaN and infinity are refused.
            y: Each node's label, as integers, strings or a Categorical. An unlabelled node has -1,
                -100, None, NaN, `pd.NA` or a masked entry, or one of the texts "", "-1", "-1.0",
                "-100", "nan", "NaN" and `"<NA>"`. "None", "NA" and "unknown" are classes.
            adj: A square matrix (SciPy sparse, dense, torch sparse or `torch_sparse`), or an
                integer edge index of the shape (2, edges) with sources over targets. A non-zero
                `adj[i, j]` is an edge from i to j, and lets j attend to i. So transpose a matrix
                whose row lists a node's neighbours, such as that of `kneighbors_graph` or PyG's
                `adj_t`. A repeated edge counts once, and every node attends to itself. Weights are
                not used, so a dense matrix of distances gets a warning. With two nodes, a 2 x 2
                array is read as a matrix, with a warning if as an edge index it would be another
                graph. Without `adj`, a nearest-neighbour graph of X is built.
            validation: A mask or the numbers of labelled nodes whose labels are not trained on. The
                epoch with the lowest loss on them is kept.
        """
        # A fit that fails must not leave the last model beside new feature names.
        self.__dict__.pop("model_", None)
        settings = FitSettings(**{name: getattr(self, name) for name in FitSettings.model_fields})
        seed = _seed_from(self.random_state)
        features = read_features(self, X, reset=True)
        wanted = settings.normalize
        self.normalized_ = looks_like_counts(features) if wanted is None else wanted
        features = unit_rows(features) if self.normalized_ else features
        count = features.shape[0]
        check_aligned(X, y)
        nodes, labels = read_labels(y, count)
        classes = np.full(count, -1, dtype=np.int64)
        self.classes_, classes[nodes] = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has one class, {labels[0]}, and needs two. -1 means unlabelled.")
        held_out = _held_out(classes, validation, settings, seed)
        if adj is None:
            self._neighbours: NeighbourGraph | None = NeighbourGraph(
                features.copy(), settings.n_neighbors
            )
            graph = self._neighbours.graph()
        else:
            if settings.n_neighbors != NEIGHBOURS:
                warnings.warn("n_neighbors has no effect on a fit with adj.", stacklevel=2)
            self._neighbours, graph = None, read_adjacency(adj, count)
        split = np.where(held_out, -1, classes), np.where(held_out, classes, -1)
        # A fresh seed for every fit would fill the cache and never read it.
        cluster_seed = 0 if settings.cache_dir and self.random_state is None else seed
        fitting = Fitting(settings, features, graph, *split, seed, cluster_seed)
        self.model_, self.history_, self.best_epoch_ = fitting.run()
        return self

    def predict_proba(self, X: Any, adj: Any = None) -> np.ndarray:
        """Each node's class probabilities, on the graph of the fit or on any other.

        Without `adj`, each row attends to its nearest rows of a fit that had no `adj` either. After
        a fit that had one, it warns, and uses a nearest-neighbour graph of `X`. A DataFrame with
        the columns of the fit in another order is refused.
        """
        check_is_fitted(self)
        features = read_features(self, X, reset=False)
        features = unit_rows(features) if self.normalized_ else features
        count = features.shape[0]
        if adj is not None:
            graph = read_adjacency(adj, count)
        elif self._neighbours is not None:
            features, graph = self._neighbours.joined_by(features)
        else:
            warnings.warn(
                "The classifier was fitted with adj and is given none, so it uses a kNN graph.",
                stacklevel=2,
            )
            graph = NeighbourGraph(features, self.n_neighbors).graph()
        nodes = np.arange(graph.shape[0] - count, graph.shape[0])
        field = ReceptiveField(features, graph, nodes, self.model_.conv1.bias.device)
        return field.logits(self.model_).cpu().double().softmax(1).numpy()

    def predict(self, X: Any, adj: Any = None) -> np.ndarray:
        """Each node's most probable label."""
        best = self.predict_proba(X, adj).argmax(1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, adj: Any = None, *, sample_weight: Any = None) -> float:
        """The accuracy on the nodes that `y` labels."""
        check_aligned(X, y)
        predicted = self.predict(X, adj)
        nodes, labels = read_labels(y, len(predicted))
        if sample_weight is not None:
            sample_weight = np.asarray(from_torch(sample_weight))
            if sample_weight.shape != predicted.shape:
                raise InputError(f"sample_weight needs a value for each of {len(predicted)} nodes.")
            sample_weight = sample_weight[nodes]
        return accuracy(labels, predicted[nodes], sample_weight)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _seed_from(random_state: Any) -> int:
    if random_state is None:
        return secrets.randbits(63)
    if isinstance(random_state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(random_state.bytes(7), "little")
    if isinstance(random_state, Integral) and not isinstance(random_state, bool):
        return int(random_state)
    raise InputError(
        f"random_state: must be an integer, a NumPy generator or None, not {random_state!r}."
    )


def _held_out(classes: np.ndarray, validation: Any, settings: FitSettings, seed: int) -> np.ndarray:
    """The mask of the validation nodes."""
    mask = np.zeros(len(classes), dtype=bool)
    if validation is not None:
        if settings.validation_fraction:
            raise InputError("Give either validation_fraction or validation nodes, not both.")
        mask[read_nodes("validation", validation, len(classes))] = True
        if len(unlabelled := np.flatnonzero(mask & (classes < 0))):
            raise InputError(f"validation: node {unlabelled[0]} has no label in y.")
        if mask[classes >= 0].all():
            raise InputError("validation holds every labelled node, so none is left to train on.")
    elif fraction := settings.validation_fraction:
        stream = numpy_stream(seed, "validation")
        for label in range(classes.max() + 1):
            members = stream.permutation(np.flatnonzero(classes == label))
            mask[members[: min(round(fraction * len(members)), len(members) - 1)]] = True
        if not mask.any():
            raise InputError(f"validation_fraction: {fraction} of so few labels is no node.")
    elif settings.patience:
        raise InputError("patience: needs validation_fraction, or validation nodes given to fit.")
    return mask
