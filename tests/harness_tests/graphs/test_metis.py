import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.modalities.graphs.metis import metis_parts


def chain(count):
    return torch.stack([torch.arange(count - 1), torch.arange(1, count)])


@given(data=st.data(), count=st.integers(1, 40), recursive=st.booleans(), seed=st.integers())
def test_any_graph_fills_every_part(data, count, recursive, seed):
    node = st.integers(0, count - 1)
    pairs = data.draw(st.lists(st.tuples(node, node), max_size=80))
    parts = data.draw(st.integers(1, count))
    edges = torch.tensor(pairs).reshape(-1, 2).T
    part_of = metis_parts(edges, count, parts, recursive=recursive, seed=seed)
    assert part_of.shape == (count,)
    assert part_of.unique().tolist() == list(range(parts))


@pytest.mark.parametrize("recursive", [False, True])
def test_many_small_parts_are_filled_and_still_follow_the_graph(recursive):
    part_of = metis_parts(chain(600), 600, 300, recursive=recursive)
    assert part_of.bincount(minlength=300).min() >= 1
    # The best partition cuts 299 edges, and a random one nearly all 599.
    assert (part_of[1:] != part_of[:-1]).sum() < 400


@pytest.mark.parametrize("recursive", [False, True])
def test_finds_planted_cliques(recursive):
    clique = torch.randperm(48) % 4
    edges = torch.cat([(clique[:, None] == clique).triu().nonzero().T, chain(8)], dim=1)
    part_of = metis_parts(edges, 48, 4, recursive=recursive)
    assert torch.equal(part_of[:, None] == part_of, clique[:, None] == clique)


def test_only_the_seed_and_the_undirected_graph_decide():
    edges = torch.randint(300, (2, 900))
    noisy = torch.cat([edges.flip(0), edges[:, :400], torch.arange(300).expand(2, -1)], dim=1)
    part_of = metis_parts(edges, 300, 6, seed=0)
    assert torch.equal(metis_parts(noisy.int(), 300, 6, seed=0), part_of)
    assert not torch.equal(metis_parts(edges, 300, 6, seed=1), part_of)


@pytest.mark.parametrize(
    ("edges", "parts", "message"),
    [
        (chain(4), 5, "5 parts are more than the graph's 4 nodes"),
        (chain(4), 0, "parts: must be a positive integer"),
        (chain(5), 2, "Edge 3 goes from node 3 to node 4"),
        (chain(4) - 1, 2, "Edge 0 goes from node -1"),
        (chain(4).T, 2, r"shape \(2, edges\)"),
        (chain(4).float(), 2, "integers"),
    ],
)
def test_bad_input_never_reaches_metis(edges, parts, message):
    with pytest.raises(InputError, match=message):
        metis_parts(edges, 4, parts)
