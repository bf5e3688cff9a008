import json

import pytest
import torch
from table_victims import mixed, numbers

import attacks
from harness import InputError, TableInput

TABLES = attacks.MODALITIES.build("table")


def scored(guess, rows, pool, inputs=None, mismatch=0.5):
    labels = torch.zeros(len(rows), dtype=torch.long)
    found = attacks.Reconstruction(guess, labels, "test", mismatch, description=inputs)
    return attacks.score_table(found, rows, labels, pool=pool)


def test_cells_are_judged_in_their_own_columns():
    age = {"name": "age", "mean": 40, "scale": 10, "flags_missing": True}
    inputs = TableInput(4, columns=[age, {"name": "sex", "categories": ["f", "m"]}])
    pool = torch.tensor([[2.0, 0, 1, 0], [-2, 0, 1, 0], [0, 1, 0, 1]])  # Ages deviate by 2.
    rows = torch.tensor([[1.0, 0, 1, 0], [-3, 0, 0, 1], [0, 1, 0, 1]])
    guess = torch.tensor([[0.0, 1, 0, 1], [1.625, 0, 1, 0], [-3.75, 0, 0, 1]])
    scores = scored(guess, rows, pool, inputs)
    assert json.loads(json.dumps(scores, allow_nan=False))["rows"] == [
        {"match": 1, "wrong": [], "rebuilt": {"age": 56.25, "sex": "f"}},
        {"match": 2, "wrong": [0], "rebuilt": {"age": 2.5, "sex": "m"}},
        {"match": 0, "wrong": [], "rebuilt": {"age": None, "sex": "m"}},
    ]
    shares = [scores[key] for key in ("cell_accuracy", "row_accuracy", "exact_rows")]
    assert shares == pytest.approx([5 / 6, 2 / 3, 1 / 3])
    assert scores["baseline_cell_accuracy"] == pytest.approx(2 / 6)


@pytest.mark.parametrize("table", [numbers, mixed, lambda count: numbers(count, 2)])
@pytest.mark.parametrize("count", [1, 8, 40])
def test_exact_rows_are_broken_and_blind_guesses_are_not(table, count):
    pool, (rows, inputs) = table(300)[0], table(count)
    assert TABLES.is_broken(scored(rows.flip(0), rows, pool, inputs, mismatch=0))
    for guess in (table(count)[0], 0.6 * torch.randn_like(rows), pool.mean(0).expand_as(rows)):
        assert not TABLES.is_broken(scored(guess, rows, pool, inputs))


def test_one_exact_row_among_many_is_a_leak():
    rows, guess, pool = torch.randn(3, 50, 12)
    guess[7] = rows[3]
    assert TABLES.is_broken(scored(guess, rows, pool))


def test_a_row_that_luck_would_get_leaks_only_if_it_fits_the_update():
    inputs, pool = TableInput(2, columns=[{"name": "sex", "categories": ["f", "m"]}]), torch.eye(2)
    lucky, proved = (scored(pool[:1], pool[:1], pool, inputs, m) for m in (0.5, 0))
    assert (TABLES.is_broken(lucky), TABLES.is_broken(proved)) == (False, True)
    assert "so alike" in TABLES.blind_spot([lucky])


def test_what_cannot_be_scored_is_refused():
    rows = torch.randn(3, 4)
    with pytest.raises(InputError, match="Both must be"):
        scored(rows[:2], rows, rows)
    with pytest.raises(InputError, match="reconstruction holds NaN"):
        scored(rows / 0, rows, rows)
    with pytest.raises(InputError, match="pool needs rows of 4"):
        scored(rows, rows, rows[:, :2])
