"""Layouts of graph files that could be taken for another graph."""

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from harness import InputError
from harness.data.dataset import DATASETS

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

KARATE = nx.karate_club_graph()
PAIRS = np.array(KARATE.edges)
SHUFFLED = np.random.default_rng(1).permutation(34)[PAIRS]
NODES = pd.DataFrame(
    {
        "id": range(34),
        "label": [KARATE.nodes[node]["club"] for node in KARATE],
        "degree": [KARATE.degree[node] for node in KARATE],
        "age": np.arange(34) / 4,
    }
)
CLASSES = (NODES.label == "Officer").astype(int)


def lines(rows, separator=" ", form="{}"):
    return "".join(separator.join(map(form.format, row)) + "\n" for row in rows)


EDGES = "source,target\n" + lines(PAIRS, ",")


@pytest.fixture
def load(tmp_path):
    def load(edges=EDGES, nodes=NODES, **settings):
        (tmp_path / "edges.csv").write_text(edges)
        nodes.to_csv(tmp_path / "nodes.csv", index=False)
        return DATASETS.build(tmp_path, **settings).load(tmp_path)

    return load


def ties(graph):
    return {frozenset(edge) for edge in graph.edge_index.T.tolist()}


def as_ties(pairs):
    return set(map(frozenset, np.asarray(pairs).tolist()))


RING = [(node, (node + 1) % 34, (node + 2) % 34) for node in range(34)]
OTHER_LAYOUTS = {
    "2 x E": (lines(PAIRS.T, form="{:.18e}"), "2 x E"),
    "0/1 matrix": (lines(nx.to_numpy_array(KARATE, weight=None, dtype=int)), "adjacency matrix"),
    "weighted matrix": (lines(nx.to_numpy_array(KARATE) / 8, ","), "adjacency matrix"),
    "labelled matrix": (nx.to_pandas_adjacency(KARATE).to_csv(), "adjacency matrix"),
    "adjacency list": ("\n".join(nx.generate_adjlist(KARATE)), "adjacency list"),
    "nearest neighbours": (lines(RING), "adjacency list"),
    "row numbers": (pd.DataFrame(PAIRS[:20]).to_csv(header=False), "numbered list"),
    "header among the edges": ("3,2\nsource,target\n1,2\n", "Row 1 is an edge above"),
    "mixed separators": ("3 2\n1,2\n2,4\n5,6\n", "Row 1 names only one end"),
    "pandas' header": (pd.DataFrame(SHUFFLED).to_csv(index=False), "column numbers"),
    "pandas' header on both directions": ("0,1\n0,5\n5,0\n", "column numbers"),
    "a failed look-up": ("3,2\n#N/A,4\n", "Row 2 names the unknown node"),
    "ids cut short": ("1.0e+00 2.0e+00\n1.0e+00 1.0e+02\n", "unknown node '1.0e.02'"),
}


@pytest.mark.parametrize(("edges", "message"), OTHER_LAYOUTS.values(), ids=OTHER_LAYOUTS)
def test_another_layout_is_named(load, edges, message):
    with pytest.raises(InputError, match=message):
        load(edges)


EDGE_LISTS = {
    "savetxt": lines(PAIRS, form="{:.18e}"),
    "savetxt with fewer digits": lines(PAIRS, ",", "{:.3e}"),
    "savetxt with a header": "# source target\n" + lines(PAIRS),
    "weights": "\n".join(nx.generate_edgelist(KARATE, data=["weight"])),
    "attributes": "\n".join(nx.generate_edgelist(KARATE)),
    "some weights": lines([*PAIRS[:0:-1], (0, 1, 3)]),
    "pandas' header and index": pd.DataFrame(PAIRS[::-1]).to_csv(),
    "0,1 comes again": pd.DataFrame(PAIRS).to_csv(index=False),
    "comments": "% a, b, c\n" * 30 + "#5 6\n" + lines(PAIRS[::-1], "\t"),
    "title": "Ties in the club\n" + lines(PAIRS[::-1], ", "),
}


@pytest.mark.parametrize("edges", EDGE_LISTS.values(), ids=EDGE_LISTS)
def test_an_edge_list_gives_all_78_edges(load, edges):
    assert ties(load(edges)) == as_ties(PAIRS)


def test_a_sorted_list_that_starts_with_0_1_is_read_with_a_warning(load):
    with pytest.warns(UserWarning, match="Row 1 may be an edge .* It is read as an edge"):
        assert ties(load(lines(PAIRS, ","))) == as_ties(PAIRS)


def test_column_numbers_that_are_no_nodes_are_a_header(load):
    edges = pd.DataFrame(PAIRS + 1).to_csv(index=False)
    assert ties(load(edges, NODES.assign(id=NODES.id + 1))) == as_ties(PAIRS)


def test_a_weighted_chain_is_no_adjacency_list(load):
    chain = [(node, node + 1) for node in range(33)]
    assert ties(load(lines((*edge, 1) for edge in chain))) == as_ties(chain)


@pytest.mark.parametrize("mark", "#%")
def test_ids_may_start_as_comments_do(load, mark):
    ids = np.array([mark * (node % 2) + f"n{node}" for node in range(34)])
    edges = f"{mark} the ties\n" + lines(ids[PAIRS], ",")
    assert ties(load(edges, NODES.assign(id=ids))) == as_ties(PAIRS)
    with pytest.raises(InputError, match=f"Row 80 names the unknown node '{mark}n99'"):
        load(f"{edges}{mark}n99,n0", NODES.assign(id=ids))


def with_row(*cells):
    return pd.concat([NODES, pd.DataFrame([cells], columns=NODES.columns)])


SUMS = NODES.degree.sum(), NODES.age.sum()
XY = pd.DataFrame({"id": NODES.id, "x": NODES.age, "y": NODES.degree, "target": CLASSES})
UNCLEAR_NODES = {
    "x, y, target": (XY, "'y' or 'target'"),
    "the label twice": (NODES.assign(target=CLASSES), "'label' or 'target'"),
    "labels that are names": (NODES.assign(label=NODES.id, Class=CLASSES), "'label' or 'Class'"),
    "index": (NODES.reset_index(), "'index' looks like row numbers"),
    "index after a shuffle": (NODES[::-1].reset_index(names="level_0"), "'level_0' looks like"),
    "saved twice": (NODES.assign(**{"Unnamed: 0.1": range(34)}), "'Unnamed: 0.1' looks like"),
    "total": (with_row("Total", "", *SUMS), "Row 36, 'Total', looks like a summary"),
    "total with a label": (with_row("TOTAL:", "Officer", *SUMS), "Row 36"),
    "total in German": (with_row("Summe", "", *SUMS), "Row 36"),
    "mean": (with_row("Mean", "", 4.6, 4.1), "Row 36"),
}


@pytest.mark.parametrize(("nodes", "message"), UNCLEAR_NODES.values(), ids=UNCLEAR_NODES)
def test_unclear_nodes_are_named(load, nodes, message):
    with pytest.raises(InputError, match=message):
        load(nodes=nodes)


def test_the_remedies_work_and_lookalikes_pass(load):
    assert load(nodes=XY, label_column="target").labels.tolist() == CLASSES.tolist()
    assert load(nodes=XY.rename(columns={"target": "label"})).features.shape == (34, 2)
    assert load(nodes=NODES.reset_index(), ignore_columns="index").features.shape == (34, 2)
    assert load(nodes=NODES.assign(index=CLASSES, subject=0)).features.shape == (34, 4)
    assert len(load(nodes=with_row("total", "Officer", 1, 2)).labels) == 35
    assert len(load(nodes=with_row("ann", "", 1, 2)).labels) == 35
    assert len(load("source,target\nTotal,Total", with_row("Total", "", *SUMS)).labels) == 35
