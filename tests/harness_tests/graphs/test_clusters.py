import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import ClusterData, ClusterLoader

from harness.modalities.graphs import clusters
from harness.modalities.graphs.clusters import ClusterBatches


def random_graph(nodes=30, edges=90):
    return Data(
        x=torch.randn(nodes, 3),
        edge_index=torch.randint(nodes - 1, (2, edges)),
        edge_attr=torch.randn(edges, 2),
    )


def pairs(batch):
    return sorted(batch.n_id[batch.edge_index].T.tolist())


@pytest.mark.parametrize("edges", [0, 1, 30, 90])
@pytest.mark.parametrize("parts_per_batch", [1, 3, 7])
def test_a_batch_is_the_subgraph_that_pyg_induces(edges, parts_per_batch):
    graph = random_graph(edges=edges)
    batches = list(ClusterBatches(graph, 7, parts_per_batch))
    assert sorted(torch.cat([batch.n_id for batch in batches]).tolist()) == list(range(30))
    for batch in batches:
        expected, order = graph.subgraph(batch.n_id), batch.e_id.argsort()
        assert torch.equal(batch.x, expected.x)
        assert torch.equal(batch.edge_index[:, order], expected.edge_index)
        assert torch.equal(batch.edge_attr[order], expected.edge_attr)
    assert set(graph.keys()) == {"x", "edge_index", "edge_attr"}


def test_batches_equal_those_of_pygs_loader_on_the_same_parts(monkeypatch):
    graph = random_graph()
    graph.n_id = torch.arange(30)
    batches = ClusterBatches(graph, 6, 3)
    monkeypatch.setattr(ClusterData, "_metis", lambda *_: batches.part_of)
    ours = list(batches)
    groups = [batches.part_of[batch.n_id].unique().tolist() for batch in ours]
    theirs = ClusterLoader(ClusterData(graph, 6, log=False), batch_sampler=groups)
    assert [pairs(batch) for batch in ours] == [pairs(batch) for batch in theirs]


def test_node_ids_of_the_graph_survive():
    graph = random_graph()
    graph.n_id, graph.name = torch.arange(30) + 500, [f"cell {i}" for i in range(30)]
    graph.array, graph.words = graph.x.numpy(), graph.x.to_sparse()
    for batch in ClusterBatches(graph, 4, 2):
        assert batch.array.tolist() == batch.words.to_dense().tolist() == batch.x.tolist()
        assert torch.equal(batch.x, graph.x[batch.n_id - 500])
        assert batch.name == [f"cell {i - 500}" for i in batch.n_id.tolist()]


@pytest.mark.parametrize("recursive", [False, True])
def test_directed_chain_in_100_parts_keeps_directions(recursive):
    chain = Data(edge_index=torch.stack([torch.arange(199), torch.arange(1, 200)]), num_nodes=200)
    batches = ClusterBatches(chain, 100, recursive=recursive)
    kept = [pair for batch in batches for pair in pairs(batch)]
    assert len(batches) == 100
    assert all(target == source + 1 for source, target in kept)
    assert len(kept) == 199 - batches.cut_edges > 50
    with pytest.raises(ValueError, match="201 parts are more than the graph's 200 nodes"):
        ClusterBatches(chain, 201)
    with pytest.raises(ValueError, match="parts_per_batch"):
        ClusterBatches(chain, 2, 3)


@pytest.mark.parametrize("both_ways", [False, True])
def test_bridge_between_triangles_is_cut_and_restored(both_ways):
    edges = torch.tensor([[0, 1, 2, 3, 4, 5, 2], [1, 2, 0, 4, 5, 3, 3]])
    edges = torch.cat([edges, edges.flip(0)], dim=1) if both_ways else edges
    graph = Data(edge_index=edges, num_nodes=6)
    apart = ClusterBatches(graph, 2)
    assert apart.cut_edges == 1
    assert all([2, 3] not in pairs(batch) for batch in apart)
    (together,) = ClusterBatches(graph, 2, 2)
    assert pairs(together) == sorted(edges.T.tolist())


def test_groups_change_by_pass_and_repeat_by_seed():
    graph = random_graph()
    state = torch.get_rng_state()
    first, again = (ClusterBatches(graph, 8, 2, seed=4) for _ in range(2))
    passes = [[batch.n_id.tolist() for batch in batches] for batches in (first, first, again)]
    assert passes[0] == passes[2] != passes[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_cache_serves_the_same_graph_and_settings_only(tmp_path, monkeypatch):
    graph, other = random_graph(), random_graph()
    stored = ClusterBatches(graph, 4, cache_dir=tmp_path).part_of
    fresh = ClusterBatches(other, 4, cache_dir=tmp_path).part_of
    assert torch.equal(fresh, ClusterBatches(other, 4).part_of)
    assert not torch.equal(fresh, stored)
    for settings in ({"parts": 5}, {"parts": 4, "seed": 1}, {"parts": 4, "recursive": True}):
        ClusterBatches(graph, cache_dir=tmp_path, **settings)
    ClusterBatches(Data(edge_index=graph.edge_index, num_nodes=31), 4, cache_dir=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"] * 6
    monkeypatch.delattr(clusters, "metis_parts")
    assert torch.equal(ClusterBatches(graph, 4, cache_dir=tmp_path).part_of, stored)


def test_damaged_cache_is_replaced(tmp_path):
    graph = random_graph()
    expected = ClusterBatches(graph, 4, cache_dir=tmp_path).part_of
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    for damaged in (whole[:20], whole[:-1] + b"\x01"):
        path.write_bytes(damaged)
        with pytest.warns(UserWarning, match="Partitioning afresh"):
            assert torch.equal(ClusterBatches(graph, 4, cache_dir=tmp_path).part_of, expected)
        assert path.read_bytes() == whole
