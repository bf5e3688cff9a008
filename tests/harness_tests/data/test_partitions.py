from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.data.partitions import PARTITIONS

BALANCED = np.arange(20_000) % 10


def split(name, labels, clients, seed=0, **settings):
    data = SimpleNamespace(row_labels=torch.as_tensor(labels))
    return PARTITIONS.build(name, **settings).split(data, clients, np.random.default_rng(seed))


def assert_exact(shares, rows, clients):
    assert len(shares) == clients
    assert min(map(len, shares)) > 0
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(rows))


@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards"])
@given(st.lists(st.sampled_from([-100, 0, 1, 7]), max_size=40), st.integers(1, 6))
def test_every_row_goes_to_one_client(name, labels, clients):
    labels = [3] * 2 * clients + labels
    assert_exact(split(name, labels, clients), len(labels), clients)


@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards"])
def test_the_seed_decides_the_shares(name):
    first, again, other = (split(name, BALANCED, 5, seed)[0] for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("alpha", [1e-6, 0.1, 1e6])
def test_ten_thousand_clients_each_get_their_minimum(alpha):
    shares = split("dirichlet", BALANCED, 10_000, alpha=alpha, min_examples=2)
    assert_exact(shares, len(BALANCED), 10_000)
    assert {len(rows) for rows in shares} == {2}


@pytest.mark.parametrize("alpha", [0.2, 1, 10])
def test_shares_have_the_variance_of_a_dirichlet_distribution(alpha):
    labels, clients = np.arange(100_000) % 100, 20
    shares = split("dirichlet", labels, clients, alpha=alpha)
    fractions = np.array([np.bincount(labels[rows], minlength=100) for rows in shares]) / 1000
    expected = (clients - 1) / clients**2 / (clients * alpha + 1) * (1 + clients * alpha / 1000)
    assert fractions.var() == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(("clients", "per_client"), [(100, 2), (10, 1), (10_000, 2)])
def test_a_client_holds_no_more_classes_than_shards(clients, per_client):
    shares = split("shards", BALANCED, clients, per_client=per_client)
    assert {len(rows) for rows in shares} == {len(BALANCED) // clients}
    assert max(len(set(BALANCED[rows])) for rows in shares) == per_client


@pytest.mark.parametrize("name", ["dirichlet", "shards"])
def test_unlabelled_rows_are_no_class(name):
    labels = np.array([-100] * 1000 + [0, 1] * 10)
    for rows in split(name, labels, 10):
        assert (labels[rows] == -100).sum() == 100
        assert (labels[rows] != -100).any()


@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards"])
def test_too_many_clients_are_refused(name):
    with pytest.raises(InputError, match="4 clients cannot share 3"):
        split(name, [0, 1, 1], 4)
