"""How close a recovered graph is to the truth, beside chance."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import normalize

from harness.core.errors import InputError
from harness.core.randomness import numpy_stream
from harness.tasks.task import IGNORED

from ..attack import Reconstruction

_TOLERANCE = 0.01
"""Of a row's largest entry. Smaller entries count as zero, and smaller errors as none."""
_UNMATCHED = -1
SHUFFLES = 9999
_SHUFFLES_AT_ONCE = 101


def score_graph(
    reconstruction: Reconstruction,
    features: Tensor,
    labels: Tensor,
    edge_index: Tensor,
    *,
    mean_features: Tensor | None = None,
) -> dict[str, Any]:
    """Score a recovered graph against the true one, beside what chance would give.

    Nodes are matched one to one by their features, and edges and labels decide only among nodes
    with equal features. Edges count without direction. Missing and invented nodes count against the
    attack. The result holds these JSON values:

    - `exact_nodes`: the share of nodes with every feature right, to 1% of the row's largest.
    - `feature_f1`: the F1 score of which features are not zero. It says little about dense
      features.
    - `edge_f1` and `edge_auc`: the F1 score of the edges, and the AUC of the attack's edge scores.
    - `label_accuracy`: the share of the labelled nodes whose label is right.
    - `exact_graph`: whether all nodes, edges and labels are right, and no unlabelled node has a
      label.
    - Each of those with the prefix `baseline_`: what an attacker gets who has no update, but is
      told how many nodes, words and edges there are, and the commonest label.
    - `matches` and `exact`: each true node's recovered one, or -1, and whether its features are
      right.
    - `edges_beat_luck`: whether more edges are right than after any of 9,999 shuffles of the nodes
      within their classes. Nodes are matched by features alone for this test, so neither a lucky
      hub nor edges that follow from the labels pass it. It is None where even the true edges would
      not pass, because the classes allow too few orders, as with up to seven nodes of one class.

    Args:
        reconstruction: The attack's result.
        features: The true nodes' features.
        labels: Their labels, with -100 where the client had none.
        edge_index: The true edges.
        mean_features: The mean of public nodes. With it, chance guesses the commonest words.
    """
    truth, guess = features.detach().to_dense().cpu().double(), reconstruction.inputs.cpu().double()
    if truth.dim() != 2 or guess.shape[1:] != truth.shape[1:] or labels.shape != (len(truth),):
        raise InputError(
            f"The truth has features of shape {tuple(truth.shape)} and labels of shape "
            f"{tuple(labels.shape)}. It needs one label a node, and features as wide as the "
            f"reconstruction's, whose shape is {tuple(guess.shape)}."
        )
    if not len(truth):
        raise InputError("The true graph has no nodes.")
    edges, found = (
        _adjacency(edge_index, len(truth)),
        _adjacency(reconstruction.edge_index, len(guess)),
    )
    true_labels, found_labels = labels.cpu().numpy(), reconstruction.labels.cpu().numpy()
    matches = _match(truth, guess, edges, found, true_labels, found_labels)

    aligned = torch.from_numpy(_rows(guess.numpy(), matches, 0))
    error = (aligned - truth).abs().amax(1) <= _TOLERANCE * truth.abs().amax(1)
    exact = error.numpy() & (matches != _UNMATCHED)
    words = _words(truth)
    hits = int((words & _words(aligned)).sum())
    aligned_edges = _pairs(found, matches, False)
    edge_f1 = _f1(int((edges & aligned_edges).sum()), int(edges.sum()), int(found.sum()))
    labelled = true_labels != IGNORED
    right_labels = _rows(found_labels, matches, IGNORED) == true_labels
    ranking = np.asarray(reconstruction.details.get("edge_scores", found), dtype=float)
    return {
        "nodes": len(truth),
        "recovered_nodes": len(guess),
        "exact_nodes": float(exact.mean()),
        "feature_f1": _f1(hits, int(words.sum()), int(_words(guess).sum())),
        "edge_f1": edge_f1,
        "edge_auc": _auc(edges, _pairs(ranking.reshape(found.shape), matches, -np.inf)),
        "label_accuracy": float(right_labels[labelled].mean()) if labelled.any() else None,
        "exact_graph": float(
            len(guess) == len(truth) and exact.all() and edge_f1 == 1 and right_labels.all()
        ),
        **_chance(words, edges, true_labels[labelled], mean_features),
        "edges_beat_luck": _edges_beat_luck(truth, guess, edges, found, true_labels),
        "matches": matches.tolist(),
        "exact": exact.tolist(),
    }


def _by_features(truth: Tensor, guess: Tensor) -> np.ndarray:
    angles = torch.cdist(normalize(truth), normalize(guess))
    # Length only breaks ties, so that a guess of the right words at the wrong scale still matches.
    cost = angles + 1e-3 * torch.cdist(truth, guess) / (truth.norm() + 1e-30)
    matches = np.full(len(truth), _UNMATCHED)
    rows, columns = linear_sum_assignment(cost.numpy())
    matches[rows] = columns
    return matches


def _edges_beat_luck(
    truth: Tensor, guess: Tensor, edges: np.ndarray, found: np.ndarray, labels: np.ndarray
) -> bool | None:
    """A permutation test. It keeps both graphs' shapes, since one lucky hub gets many edges right.

    It keeps the classes too, since linking nodes of one class takes no more than the labels.
    """
    rng = numpy_stream(0, "edge luck")
    # Ties between features are broken at random: neither edges nor the nodes' order may help.
    ours, theirs = rng.permutation(len(truth)), rng.permutation(len(guess))
    matches = _by_features(truth[ours], guess[theirs])
    claimed, labels = _pairs(found[theirs][:, theirs], matches, False), labels[ours]
    edges = edges[ours][:, ours]
    if _beats_shuffles(claimed, edges, labels, rng):
        return True
    return False if _beats_shuffles(edges, edges, labels, rng) else None


def _beats_shuffles(
    claimed: np.ndarray, edges: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> bool:
    a, b = np.triu(edges).nonzero()
    hits, places = claimed[a, b].sum(), labels.argsort().argsort()
    for _ in range(SHUFFLES // _SHUFFLES_AT_ONCE):
        moved = (labels + rng.random((_SHUFFLES_AT_ONCE, len(labels)))).argsort(1)[:, places]
        if claimed[moved[:, a], moved[:, b]].sum(1).max() >= hits:
            return False
    return True


def _match(
    truth: Tensor,
    guess: Tensor,
    edges: np.ndarray,
    found: np.ndarray,
    true_labels: np.ndarray,
    found_labels: np.ndarray,
) -> np.ndarray:
    """By features. Only among nodes with equal features do edges and labels decide."""
    matches = _by_features(truth, guess)

    def agreement(candidate: np.ndarray) -> int:
        same_labels = _rows(found_labels, candidate, IGNORED) == true_labels
        return int((edges & _pairs(found, candidate, False)).sum() + same_labels.sum())

    kinds = truth.unique(dim=0, return_inverse=True)[1].tolist()
    alike = [
        (a, b) for a, b in itertools.combinations(range(len(truth)), 2) if kinds[a] == kinds[b]
    ]
    best, improved = agreement(matches), True
    while improved:
        improved = False
        for a, b in alike:
            swapped = matches.copy()
            swapped[[a, b]] = matches[[b, a]]
            if (score := agreement(swapped)) > best:
                matches, best, improved = swapped, score, True
    return matches


def _chance(
    words: Tensor, edges: np.ndarray, labels: np.ndarray, mean_features: Tensor | None
) -> dict[str, float | None]:
    counts, width = words.sum(1), words.shape[1]
    if mean_features is None:
        hits = float((counts.double().square() / width).sum())
    else:
        rank = mean_features.cpu().argsort(descending=True, stable=True).argsort()
        hits = float((words & (rank < counts[:, None])).sum())
    # A row with no zeros has only one set of words, but its values cannot be guessed.
    lucky = [1 / math.comb(width, count) if count < width else 0.0 for count in counts.tolist()]
    pairs, linked = math.comb(len(edges), 2), int(edges.sum()) // 2
    return {
        "baseline_exact_nodes": sum(lucky) / len(lucky),
        "baseline_feature_f1": _f1(hits, int(counts.sum()), int(counts.sum())),
        "baseline_edge_f1": linked / pairs if linked else 1.0,
        "baseline_edge_auc": 0.5,
        "baseline_label_accuracy": float(np.bincount(labels).max() / len(labels))
        if len(labels)
        else None,
        "baseline_exact_graph": math.prod(lucky) * (1 / math.comb(pairs, linked)),
    }


def _words(features: Tensor) -> Tensor:
    return features.abs() > _TOLERANCE * features.abs().amax(1, keepdim=True)


def _adjacency(edge_index: Tensor | None, nodes: int) -> np.ndarray:
    matrix = np.zeros((nodes, nodes), dtype=bool)
    if edge_index is not None and edge_index.numel():
        if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.is_floating_point():
            raise InputError(
                f"edge_index must be two rows of integers, not {edge_index.dtype} of shape "
                f"{tuple(edge_index.shape)}."
            )
        if edge_index.min() < 0 or edge_index.max() >= nodes:
            raise InputError(f"edge_index must number the graph's own nodes, 0 to {nodes - 1}.")
        matrix[tuple(edge_index.cpu().numpy())] = True
    np.fill_diagonal(matrix, False)
    return matrix | matrix.T


def _rows(values: np.ndarray, matches: np.ndarray, missing: float) -> np.ndarray:
    """`values` in the true nodes' order. The index -1 reaches a row of `missing`."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), missing, values.dtype)])[matches]


def _pairs(matrix: np.ndarray, matches: np.ndarray, missing: float) -> np.ndarray:
    return _rows(_rows(matrix, matches, missing).T, matches, missing).T


def _f1(hits: float, true: int, claimed: int) -> float:
    return 2 * hits / (true + claimed) if true + claimed else 1.0


def _auc(edges: np.ndarray, ranking: np.ndarray) -> float | None:
    upper = np.triu_indices(len(edges), 1)
    linked, ranks = edges[upper], rankdata(ranking[upper])
    positives, negatives = int(linked.sum()), int((~linked).sum())
    if not positives or not negatives:
        return None
    return float((ranks[linked].sum() - positives * (positives + 1) / 2) / (positives * negatives))
