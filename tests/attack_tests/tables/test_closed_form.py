import pytest
import torch
from table_victims import TASKS, mixed, numbers, victim

import attacks
from harness import TableInput


def assert_exact(observation, rows, labels, atol=2e-3):
    found = attacks.invert(observation)
    assert (found.method, found.details["verified"]) == ("closed-form", True)
    order = torch.cdist(rows, found.inputs).argmin(1)
    torch.testing.assert_close(found.inputs[order], rows, atol=atol, rtol=0)
    torch.testing.assert_close(found.labels[order], labels, atol=0, rtol=1e-3)
    return found


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("widths", [(100,), (64, 64)], ids=str)
@pytest.mark.parametrize(("table", "training"), [(numbers, None), (mixed, {})])
def test_eight_rows_and_their_targets_are_exact(table, training, widths, task):
    rows, inputs = table(8)
    observation, labels = victim(rows, inputs, task, widths, training=training)
    assert assert_exact(observation, rows, labels).mismatch < 1e-6


def test_rows_in_raw_units_are_not_clamped():
    rows = 30 * torch.randn(4, 10) - 5
    observation, labels = victim(rows, TableInput(10, 4), "regression")
    assert_exact(observation, rows, labels, atol=0.01)


def test_it_says_which_tensors_it_left_out():
    ignored = attacks.invert(victim(*numbers(1))[0]).details["ignored"]
    assert "4 of the update's 6 tensors" in ignored[0]


def test_a_wrong_split_is_not_verified():
    rows, inputs = numbers(16, 30)
    observation, _ = victim(rows, inputs, "binary", widths=(24,))
    found = attacks.invert(observation, method={"name": "closed-form", "rounds": 2})
    assert torch.cdist(rows, found.inputs).amin(1).max() > 0.1
    assert not found.details["verified"]
