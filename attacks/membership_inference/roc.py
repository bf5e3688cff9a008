"""How well scores tell members from non-members. A tie counts as the toss of a coin."""

import math
from typing import Any

import numpy as np
from scipy import stats

FPR = 0.01
_TAIL = 0.025
_POINTS = 40


def summary(members: np.ndarray, others: np.ndarray) -> dict[str, Any]:
    """JSON values. The intervals are at 95%, and `roc` has a list of FPRs and one of TPRs."""
    auc, fpr, tpr = _placements(members, others).mean(), *_curve(members, others)
    grid = np.geomspace(min(1 / len(others), FPR), 1, _POINTS)
    return {
        "auc": float(auc),
        "auc_interval": _auc_interval(members, others),
        "tpr": _tpr_at(FPR, fpr, tpr),
        "tpr_interval": _tpr_interval(len(members), len(others), fpr, tpr),
        "members": len(members),
        "non_members": len(others),
        "null_variance": _null_variance(members, others),
        "roc": [grid.round(6).tolist(), [round(_tpr_at(rate, fpr, tpr), 6) for rate in grid]],
    }


def chance_of(summaries: list[dict[str, Any]]) -> float:
    """That luck gives these AUCs or higher ones: Mann and Whitney's test, pooled as van Elteren's.

    Each message counts by its precision, and one whose scores are all equal not at all.
    """
    telling = [own for own in summaries if own["null_variance"] > 0]
    if not telling:
        return 1.0
    sizes = np.array([[own["members"], own["non_members"]] for own in telling])
    weights = sizes.prod(1) / (sizes.sum(1) + 1)
    advantage = weights @ [own["auc"] - 0.5 for own in telling]
    variance = weights**2 @ [own["null_variance"] for own in telling]
    return float(stats.norm.sf(advantage / math.sqrt(variance)))


def _placements(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """The share of `rivals` that each score beats."""
    ranked = np.sort(rivals)
    below, up_to = (np.searchsorted(ranked, scores, side) for side in ("left", "right"))
    return (below + up_to) / (2 * len(rivals))


def _null_variance(members: np.ndarray, others: np.ndarray) -> float:
    """Of the AUC, were the members drawn at random from all."""
    ranks = stats.rankdata(np.concatenate([members, others]))
    return float(ranks.var(ddof=1) / (len(ranks) * len(members) * len(others)))


def _auc_interval(members: np.ndarray, others: np.ndarray) -> list[float]:
    """DeLong's variance, as the Wilson interval of as many trials as have that variance.

    So it stays within [0, 1], and has a width even where every member beats every non-member.
    """
    inside, outside = _placements(members, others), _placements(others, members)
    auc = float(inside.mean())
    variance = sum(own.var(ddof=1) / len(own) for own in (inside, outside))
    # Few scores near the top understate it. Evenly spread ones are each worth three trials.
    trials = min(3 * len(members), 3 * len(others), auc * (1 - auc) / variance if variance else 0)
    trials = trials or min(len(members), len(others))
    prior = stats.norm.isf(_TAIL) ** 2 / trials
    half = math.sqrt(prior * auc * (1 - auc) + prior**2 / 4)
    return [float(np.clip((auc + prior / 2 + side) / (1 + prior), 0, 1)) for side in (-half, half)]


def _curve(members: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    thresholds = np.append(np.inf, np.unique(np.concatenate([members, others]))[::-1])
    fpr, tpr = (1 - np.searchsorted(np.sort(s), thresholds) / len(s) for s in (others, members))
    return fpr, tpr


def _tpr_at(rate: float, fpr: np.ndarray, tpr: np.ndarray) -> float:
    at = np.searchsorted(fpr, rate + 1e-12, "right") - 1
    return float(np.interp(rate, fpr[at : at + 2], tpr[at : at + 2]))


def _tpr_interval(members: int, others: int, fpr: np.ndarray, tpr: np.ndarray) -> list[float]:
    """The threshold is as uncertain as the members above it, so both are drawn.

    The count of non-members above the true threshold is binomial, which leaves it between two
    neighbours in rank. Each end takes the one that is worse for it, and Clopper and Pearson's law.
    """
    rng = np.random.default_rng(0)
    above = np.arange(others + 1)
    odds = stats.binom.pmf(above, others, FPR)
    counts, draws = np.unique(rng.choice(above, 4000, p=odds / odds.sum()), return_counts=True)

    def hits(rates: np.ndarray) -> np.ndarray:
        found = [members * _tpr_at(rate, fpr, tpr) if rate >= 0 else 0 for rate in rates / others]
        return np.repeat(found, draws)

    fewest, most = hits(counts - 1), hits(counts)
    low = rng.beta(fewest + 1e-9, members - fewest + 1)
    high = rng.beta(most + 1, members - most + 1e-9)
    return [float(np.quantile(low, _TAIL)), float(np.quantile(high, 1 - _TAIL))]
