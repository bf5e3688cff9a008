"""What an epsilon allows a membership test, against mechanisms whose best test is known."""

import math

import pytest
from scipy.stats import norm

from harness import InputError
from harness.privacy.epsilon import epsilon, most_tpr


def test_randomised_response_meets_the_limit():
    truthful = math.e / (1 + math.e)
    assert most_tpr(1, 0, 1 - truthful) == pytest.approx(truthful)
    # A test that also accuses half of those who answered no.
    assert most_tpr(1, 0, 1 - truthful / 2) == pytest.approx((1 + truthful) / 2)


@pytest.mark.parametrize("fpr", [0.001, 0.01, 0.5, 0.9])
def test_the_best_test_on_a_gaussian_mechanism_stays_within_it(fpr):
    assert norm.cdf(norm.ppf(fpr) + 1 / 2) <= most_tpr(epsilon(1, 2, 1, 1e-5), 1e-5, fpr) <= 1


def test_extremes():
    assert most_tpr(0, 0, 0.01) == pytest.approx(0.01)
    assert most_tpr(40_000, 1e-5, 0.01) == most_tpr(math.inf, 1e-5, 0.01) == 1
    assert most_tpr(40_000, 1e-5, 0) == 1e-5
    with pytest.raises(InputError, match="epsilon must be at least 0"):
        most_tpr(math.nan, 1e-5, 0.01)
