"""The membership audit's figures and verdicts, against scikit-learn, SciPy and simulation."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from attacks import AUDITS, Case, Modality, NotApplicableError, Series
from attacks.membership_inference.kind import Answer
from attacks.membership_inference.roc import chance_of, summary

AUDIT = AUDITS.build("membership")


def finding(members, others):
    scores = torch.from_numpy(np.concatenate([members, others]))
    truth = {"membership/is_member": torch.arange(len(scores)) < len(members)}
    return AUDIT.score(Case(truth, 2, Modality(), guess=(Answer(scores, frozenset()), [])))


def leaks(findings, **luck):
    return AUDIT.leaks(Series(findings, [], 2, Modality(), **luck))


@pytest.mark.parametrize("digits", [0, 9])
def test_figures_agree_with_the_libraries(digits):
    rng = np.random.default_rng(0)
    members, others = rng.normal(0.3, size=80).round(digits), rng.normal(size=350).round(digits)
    found, both = summary(members, others), (np.arange(430) < 80, np.append(members, others))
    assert found["auc"] == pytest.approx(roc_auc_score(*both))
    assert found["tpr"] == pytest.approx(np.interp(0.01, *roc_curve(*both)[:2]))
    test = stats.mannwhitneyu(members, others, alternative="greater", use_continuity=False)
    assert chance_of([found]) == pytest.approx(test.pvalue)
    assert len(json.dumps(found, allow_nan=False)) < 1500


def test_equal_scores_are_chance():
    found = finding(np.zeros(50), np.zeros(500))
    assert (found.figure, found.baseline, found.broken) == (0.5, 0.5, False)
    assert found.details["tpr"] == pytest.approx(0.01)
    assert not leaks([found])


@pytest.mark.parametrize(("members", "others"), [(10, 60), (300, 600)])
def test_intervals_cover_the_truth(members, others):
    rng = np.random.default_rng(0)
    truth = {"auc": stats.norm.cdf(1.5 / 2**0.5), "tpr": stats.norm.sf(stats.norm.isf(0.01) - 1.5)}
    found = [summary(rng.normal(1.5, size=members), rng.normal(size=others)) for _ in range(150)]
    for key, value in truth.items():
        low, high = np.array([own[f"{key}_interval"] for own in found]).T
        assert ((low <= value) & (value <= high)).mean() > 0.89
        assert members < 300 or (high - low).mean() < {"auc": 0.06, "tpr": 0.25}[key]


def test_a_perfect_result_on_few_members_is_not_certain():
    found = summary(np.arange(8.0) + 300, np.arange(256.0))
    assert found["auc"] == found["tpr"] == found["auc_interval"][1] == 1
    assert found["auc_interval"][0] < 0.9
    assert found["tpr_interval"][0] < 0.7


def test_noise_leaks_no_more_often_than_luck_allows_and_breaks_nothing():
    rng = np.random.default_rng(0)
    found = [finding(rng.normal(size=10), rng.normal(size=100)) for _ in range(400)]
    assert not any(own.broken or own.caveat for own in found)
    called = sum(leaks(found[at : at + 2], luck=0.1) for at in range(0, 400, 2))
    assert 5 < called < stats.binom.isf(0.01, 200, 0.1)


def test_a_small_advantage_leaks_once_it_is_sure_and_so_does_one_clear_message():
    rng = np.random.default_rng(0)
    slight = [finding(rng.normal(0.1, size=200), rng.normal(size=400)) for _ in range(20)]
    assert not any(own.broken for own in slight)
    assert leaks(slight)
    blank = [finding(rng.normal(size=200), rng.normal(size=400)) for _ in range(20)]
    clear = finding(rng.normal(5, size=8), rng.normal(size=256))
    assert clear.broken
    assert not leaks(blank)
    assert leaks([*blank, clear])


def test_members_who_score_lower_are_not_called_private():
    assert "lower than luck" in finding(np.arange(50.0), np.arange(50.0) + 50).caveat


def test_it_says_why_it_does_not_apply():
    with pytest.raises(NotApplicableError, match="at least 8 examples"):
        AUDIT.answer(None, {}, 0)
