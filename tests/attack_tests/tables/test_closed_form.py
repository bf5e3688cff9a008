import pytest
import torch
from table_victims import TASKS, mixed, numbers, victim
from torch import nn

import attacks
from harness import InputError, Observation, TableInput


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


def test_more_rows_than_features_come_from_a_later_layer():
    rows, inputs = numbers(12, 5)
    observation, labels = victim(rows, inputs, widths=(100, 100))
    assert assert_exact(observation, rows, labels).details["layer"] == "2"


@pytest.mark.parametrize(("task", "widths"), [("binary", (64,)), ("five classes", (32, 32))])
def test_rows_that_open_the_same_units_are_not_certified(task, widths):
    rows, inputs = numbers(4)
    rows[1] = 1.05 * rows[0]
    observation, _ = victim(rows, inputs, task, widths)
    found = attacks.invert(observation, method={"name": "closed-form", "rounds": 3})
    misses = torch.cdist(found.inputs, rows).amin(1)
    assert (misses[: found.details["certified"]] < 0.01).all()
    assert misses.min() < 0.01


def test_a_norm_of_the_batch_before_the_layer_is_refused():
    rows, inputs = numbers(4)
    model = nn.Sequential(nn.BatchNorm1d(12), nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 3))
    nn.functional.cross_entropy(model(rows), torch.arange(4) % 3).backward()
    gradient = {name: weight.grad for name, weight in model.named_parameters()}
    with pytest.raises(InputError, match="takes the row itself"):
        attacks.invert(Observation.from_gradient(model, gradient, inputs), method="closed-form")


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
