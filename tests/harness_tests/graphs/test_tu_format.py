import shutil

import pytest
import torch
from torch_geometric.io import read_tu_data

from harness import InputError
from harness.data.dataset import DATASETS
from harness.modalities.graphs.datasets.graph_objects import checked_graphs
from harness.modalities.graphs.datasets.tu_format import read_tu

FILES = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n5, 4\n",
    "graph_indicator": "1\n1\n1\n2\n2\n3\n",
    "graph_labels": "1\n-1\n1\n",
}
LABELS = {"node_labels": "3\n3\n9\n9\n3\n9\n"}
ATTRIBUTES = {"node_attributes": "0.5\n1\n2\n3\n4\n-5\n"}


def folder(path, **changes):
    for part, text in (FILES | changes).items():
        if text is not None:
            (path / f"TOY_{part}.txt").write_text(text)
    return path


@pytest.mark.parametrize(
    ("files", "second"),
    [
        (LABELS, [[0.0, 1], [1, 0]]),
        (ATTRIBUTES, [[3.0], [4]]),
        (LABELS | ATTRIBUTES, [[3.0, 0, 1], [4, 1, 0]]),
        ({}, [[1, 0.693147], [1, 0]]),
    ],
)
def test_features_are_attributes_then_labels_or_else_degrees(tmp_path, files, second):
    graphs, targets = checked_graphs(read_tu(folder(tmp_path, **files), has_classes=True))
    torch.testing.assert_close(graphs[1].x, torch.tensor(second))
    assert graphs[1].edge_index.tolist() == [[1], [0]]
    assert [(g.num_nodes, g.num_edges) for g in graphs] == [(3, 4), (2, 1), (1, 0)]
    assert targets.tolist() == [1, -1, 1]


def test_regression_takes_the_graphs_attributes(tmp_path):
    graphs = read_tu(folder(tmp_path, graph_attributes="0.5\n1.5\n-2\n"), has_classes=False)
    assert [float(graph.y) for graph in graphs] == [0.5, 1.5, -2]


def test_a_file_as_people_save_it_reads_the_same(tmp_path):
    saved = "\ufefffrom;to\r\n1;2\r\n2;1\r\n\r\n2;3\r\n3;2\r\n5;4"
    edges = [g.edge_index.tolist() for g in read_tu(folder(tmp_path, A=saved), True)]
    assert edges == [g.edge_index.tolist() for g in read_tu(folder(tmp_path), True)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"A": None}, "lacks the file NAME_A.txt"),
        ({"A": "1, 2\n2,"}, "TOY_A.txt: Row 2, column 2"),
        ({"A": "1\n2, 1\n2, 3\n3, 2\n"}, "Row 1 has fewer cells"),
        ({"A": "0, 1\n"}, "names node 0"),
        ({"A": "1, 2.5\n"}, "must hold whole numbers"),
        ({"A": "1, 2, 1\n"}, "must hold 2 numbers"),
        ({"A": "3, 4\n"}, r"\[3, 4\] joins nodes"),
        ({"graph_labels": "1\n-1\n"}, "names graph 3"),
        ({"graph_labels": "1\n-1\n1\n1\n"}, "gives graph 4 no node"),
        ({"graph_labels": ""}, "TOY_graph_labels.txt"),
        ({"node_labels": "1\n2\n"}, "has 2 rows, but TOY_graph_indicator.txt has 6"),
        ({"B_A": "1, 2\n"}, "several datasets"),
    ],
)
def test_damage_is_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        DATASETS.resolve(folder(tmp_path, **changes)).load(tmp_path)


def test_mutag_is_what_pyg_reads(public_data, tmp_path):
    copy = shutil.copytree(public_data("MUTAG"), tmp_path / "raw")
    graphs, (data, slices, _) = read_tu(tmp_path, True), read_tu_data(str(copy), "MUTAG")
    assert torch.equal(torch.cat([graph.x for graph in graphs]), data.x)
    for graph, start, end in zip(
        graphs, slices["edge_index"], slices["edge_index"][1:], strict=False
    ):
        in_order = graph.coalesce()
        assert torch.equal(in_order.edge_index, data.edge_index[:, start:end])
        assert torch.equal(in_order.edge_attr, data.edge_attr[start:end])
    assert [int(graph.y > 0) for graph in graphs] == data.y.tolist()
