"""The labels audit's chance, and how often it takes luck for a leak."""

import pytest
import torch

from attacks import AUDITS, Case, Modality, NotApplicableError, Reconstruction, Series

LABELS = AUDITS.build("labels")


def finding(found, true, granted=False, **public):
    found, truth = torch.as_tensor(found), {"labels": torch.as_tensor(true)}
    truth |= {f"public/{key}": torch.tensor(value) for key, value in public.items()}
    rebuilt = Reconstruction(torch.zeros(len(found), 1), found, "", 0)
    return LABELS.score(Case(truth, 10, Modality(), granted, found=rebuilt))


def leaks(findings):
    return LABELS.leaks(Series(findings, [], 10, Modality()))


def test_chance_is_that_of_the_public_shares():
    assert finding([3], [3]).baseline == pytest.approx(0.1, abs=0.01)
    # Each of two different labels is among two draws 19 times in 100.
    assert finding([3, 4], [4, 0]).baseline == pytest.approx(0.19, abs=0.01)
    assert finding([3, 4], [4, 0]).figure == 0.5
    assert finding([0], [0], class_shares=[0.9, 0.1]).baseline == pytest.approx(0.9, abs=0.01)


def test_unknown_and_ignored_labels_match_nothing():
    assert finding([-1, -1], [1, 2]).figure == 0
    assert finding([-100, 2], [-100, 2]).figure == 1


def test_blind_guesses_are_rarely_a_leak_and_right_ones_are():
    draws = torch.randint(10, (100, 3, 2, 4))
    assert sum(leaks([finding(*pair) for pair in messages]) for messages in draws) <= 2
    assert leaks([finding(true, true) for true, _ in draws[0]])
    assert not leaks([finding([3], [3])])


def test_a_blind_guess_of_one_class_is_no_skill_against_a_client_of_one_class():
    assert not leaks([finding([3] * 16, [3] * 16)])
    assert finding([3] * 16, [3] * 16).baseline == pytest.approx(0.1, abs=0.02)
    assert leaks([finding([label] * 16, [label] * 16) for label in (3, 5, 1)])


def test_right_counts_of_two_classes_add_up_to_a_leak():
    # Luck gets six and two right 31 times in 100, and five times in a row under 1 in 100.
    right = finding([0] * 6 + [1] * 2, [0] * 6 + [1] * 2, class_shares=[0.76, 0.24])
    assert not leaks([right] * 3)
    assert leaks([right] * 5)


def test_granted_labels_and_real_targets_are_not_audited():
    with pytest.raises(NotApplicableError, match="granted"):
        finding([3], [3], granted=True)
    with pytest.raises(NotApplicableError, match="counts classes"):
        finding([0.5], [0.5])
