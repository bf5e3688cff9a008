import random
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from harness import FederationConfig, InputError
from harness.data.dataset import DATASETS
from harness.tasks.task import IGNORED

NODES = """id,label,split,height,width
ann,cat,train,0.5,1
bob,dog,train,-2.25,0
zoë,cat,test,3,1
dan,,,1500,0
eve,dog,val,0,0
"""
EDGES = "source,target\nann,bob\nbob,zoë\ndan,ann\n"
FEATURES = np.array([[0.5, 1], [-2.25, 0], [3, 1], [1500, 0], [0, 0]])
PAIRS = np.array([[0, 1], [1, 2], [3, 0]])
LABELS = np.array([0, 1, 0, -1, 1])


def load(path, **settings):
    return DATASETS.build(path, **settings).load(path.parent)


def from_csv(folder, nodes=NODES, edges=EDGES, **settings):
    for name, content in (("nodes.csv", nodes), ("edges.csv", edges)):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load(folder, **settings)


def from_arrays(folder, arrays, **settings):
    np.savez(folder / "graph.npz", **arrays)
    return load(folder / "graph.npz", **settings)


def members(mask):
    return mask.nonzero()[:, 0].tolist()


def assert_is_the_sample(graph):
    assert graph.features.tolist() == FEATURES.tolist()
    assert graph.edge_index.T.tolist() == [[0, 1], [0, 3], [1, 0], [1, 2], [2, 1], [3, 0]]
    assert graph.labels.tolist() == [0, 1, 0, IGNORED, 1]
    assert [members(m) for m in (graph.train, graph.validation, graph.test)] == [[0, 1], [4], [2]]


def shouting(text):
    header, rest = text.split("\n", 1)
    return f"{header.upper()}\n{rest}"


def each_line(change):
    return lambda text: "".join(f"{change(n, line)}\n" for n, line in enumerate(text.splitlines()))


SAVED_AS = {
    "plain": lambda text: text,
    "excel": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": lambda text: text.replace("\n", "\r"),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "german": lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
    "pipes": lambda text: text.replace(",", " | "),
    "upper-case header": shouting,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n,,\n\n"),
    "title": lambda text: "Export of 1 May, by Ann\n\n" + text,
    "quoted": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "empty last columns": each_line(lambda _, line: line + ",,"),
    "empty first column": each_line(lambda _, line: "," + line),
    "pandas index": each_line(lambda n, line: f"{n - 1 if n else ''},{line}"),
}


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_csv_files_read_alike_however_they_were_saved(tmp_path, saved):
    graph = from_csv(tmp_path, saved(NODES), saved(EDGES))
    assert_is_the_sample(graph)
    assert graph.class_names == ["cat", "dog"]


@pytest.mark.parametrize(
    "edges",
    [
        "# a comment\nann bob\nbob  zoë\ndan ann",
        "Weight,To,From\n1,bob,ann\n1,zoë,bob\n2,ann,dan\n1,ann,bob\n1,eve,eve",
        EDGES.replace("ë", "e\N{COMBINING DIAERESIS}"),
    ],
)
def test_other_forms_of_edge_lists(tmp_path, edges):
    assert_is_the_sample(from_csv(tmp_path, edges=edges))


def test_what_pandas_writes(tmp_path):
    nodes = pd.DataFrame(FEATURES).assign(y=[2, 10, 2, None, 10])
    for split, chosen in {"train": [0, 1], "val": [4], "test": [2]}.items():
        nodes[f"{split}_mask"] = nodes.index.isin(chosen)
    edges = pd.DataFrame(PAIRS.astype(float), columns=["src", "dst"])
    graph = from_csv(tmp_path, nodes.to_csv(), edges.to_csv())
    assert_is_the_sample(graph)
    assert graph.class_names == ["2", "10"]


def test_named_files_and_columns(tmp_path):
    renamed = NODES.replace("id,label", "Person,Pet")
    (tmp_path / "people.tsv").write_text(renamed, encoding="utf-8")
    (tmp_path / "ties.txt").write_text(EDGES, encoding="utf-8")
    settings = {"id_column": "person", "label_column": "pet", "ignore_columns": "height"}
    dataset = DATASETS.build(
        "graph-csv", nodes="people.tsv", edges="ties.txt", directed=True, **settings
    )
    graph = dataset.load(tmp_path)
    assert graph.features.tolist() == FEATURES[:, 1:].tolist()
    assert graph.edge_index.T.tolist() == PAIRS.tolist()


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES, EDGES + "\nann,tom\n", "edges.csv: Row 6 names the unknown node 'tom'"),
        (NODES, EDGES + "ann\n", "Row 5 names only one end"),
        (NODES, "a,b\nann,bob", "Row 1 .* If it is a header"),
        (NODES, "", "edges.csv: It is empty"),
        (NODES + "bob,cat,,1,1", EDGES, "nodes.csv: Row 7 repeats the id 'bob' of row 3"),
        (NODES + "tom,cat,,1,1,1", EDGES, "Row 7 has more cells"),
        (NODES + "tom,cat,,NaN,1", EDGES, "Row 7, column 'height': the value is missing"),
        (NODES + "tom,cat,,1,1e99", EDGES, "Row 7, column 'width': '1e99' is not a plain"),
        (NODES + 'tom,cat,,"1,250",1', EDGES, "'1,250' could be a fraction or thousands"),
        (NODES + 'tom,cat,,"1,25",1', EDGES, "'0.5' does not use the decimal mark"),
        (NODES + "tom,Cat,,1,1", EDGES, "'cat' and 'Cat' differ only in case"),
        (NODES + "tom,ｃａｔ.,,1,1", EDGES, "Spell each class one way"),  # noqa: RUF001
        (NODES + 'tom,cat,,"1,250.5",1', EDGES, "Row 7.* has a thousands separator"),
        (NODES + "tom,0.37,,1,1", EDGES, "'0.37' is a fraction"),
        (NODES + "tom,cat,trian,1,1", EDGES, "Row 7: the split is 'trian'"),
        (NODES.replace("label", "pet"), EDGES, "dataset.label_column"),
        (NODES.replace("id,", "person,"), EDGES, "dataset.id_column"),
        (NODES.replace("test", "train"), EDGES, "no labelled node is in the test split"),
        (b"PK\3\4\0\0", EDGES, "not text"),
    ],
)
def test_a_csv_mistake_is_named(tmp_path, nodes, edges, message):
    with pytest.raises(InputError, match=message):
        from_csv(tmp_path, nodes, edges)


def test_damaged_csv_files_raise_only_input_errors(tmp_path):
    rng, outcomes = random.Random(0), set()
    pieces = [b"", b",", b";", b"\n", b"\r", b'"', b"\t", b" ", b"#", b"\0", b"\xff\xfe", b"\x81"]
    pieces += [b"id", b"label", b"train_mask", b"source", b"-1", b"1e999", b".", b"9" * 5000]
    for _ in range(600):
        files = [bytearray(NODES.encode()), bytearray(EDGES.encode())]
        for _ in range(rng.randint(1, 4)):
            file = rng.choice(files)
            at = rng.randint(0, len(file))
            file[at : at + rng.choice([0, 0, 1, 3, 30])] = rng.choice(pieces)
        try:
            graph = from_csv(tmp_path, *map(bytes, files))
        except InputError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert graph.features.isfinite().all()
            assert (graph.edge_index < len(graph.features)).all()
    assert outcomes == {"read", "refused"}


def csr_arrays(prefix, matrix):
    matrix = sparse.csr_array(matrix)
    return {f"{prefix}_{k}": getattr(matrix, k) for k in ("data", "indices", "indptr", "shape")}


ADJACENCY = sparse.csr_array((np.ones(3), tuple(PAIRS.T)), (5, 5)).toarray()
INDICES = {"idx_train": [0, 1], "idx_val": [4], "idx_test": [2]}
MASKS = {f"{key[4:]}_mask": np.isin(range(5), nodes) for key, nodes in INDICES.items()}
PYG = {"x": FEATURES, "y": LABELS, "edge_index": PAIRS.T, **MASKS}
LAYOUTS = {
    "pyg": PYG,
    "csr": {**csr_arrays("adj", ADJACENCY), **csr_arrays("attr", FEATURES), "labels": LABELS}
    | {"idx_to_node": np.array({0: "never unpickled"}), **INDICES},
    "several splits": {"node_features": FEATURES, "node_labels": LABELS, "edges": PAIRS}
    | {f"{key}s": np.stack([mask, ~mask]) for key, mask in MASKS.items()},
    "dense": {"Features": FEATURES, "labels": np.eye(3)[LABELS, :2], "adj": ADJACENCY, **INDICES},
    "text labels": PYG | {"y": np.array(["cat", "dog", "cat", "", "dog"])},
}


@pytest.mark.parametrize("arrays", LAYOUTS.values(), ids=LAYOUTS)
def test_npz_layouts(tmp_path, arrays):
    assert_is_the_sample(from_arrays(tmp_path, arrays))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": [[0, 1, 2], [1, 5, 0]]}, "Entry 1 of 'edge_index' names the node 5"),
        ({"x": np.where(FEATURES == 3, np.nan, FEATURES)}, "Feature 0 of node 2 is nan"),
        ({"y": LABELS[:4]}, "a label for each of 5 nodes"),
        ({"y": LABELS.astype(object)}, "could run code"),
        ({"test_mask": MASKS["train_mask"]}, "node 0 is in both train and test"),
        ({"class_names": ["cat"]}, "no name for the label 1"),
        ({"features": FEATURES}, "mean the same"),
    ],
)
def test_an_npz_mistake_is_named(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        from_arrays(tmp_path, PYG | change)


def test_odd_npz_arrays_raise_only_input_errors(tmp_path):
    odd = [3, [], [[]], "text", [-7, 10**12], np.ones((5, 5, 2)), [np.inf] * 5, [1j] * 5]
    refusals = 0
    for arrays in (PYG, LAYOUTS["csr"], LAYOUTS["dense"]):
        for key in arrays:
            for value in odd:
                try:
                    assert from_arrays(tmp_path, arrays | {key: value}).features.isfinite().all()
                except InputError:
                    refusals += 1
    assert refusals > 100


def test_a_file_is_a_graph_by_its_keys_also_in_the_runs_data_folder(tmp_path):
    np.savez(tmp_path / "graph.npz", **PYG)
    np.savez(tmp_path / "images.npz", x=np.zeros((5, 4, 4)), y=LABELS)
    for file, kind in (("graph.npz", "graph-npz"), ("images.npz", "npz")):
        assert DATASETS.name_of(FederationConfig(dataset=file, data=tmp_path).dataset) == kind


def test_normalising_and_training_on_all_labels(tmp_path):
    arrays = PYG | {"train_mask": np.arange(5) == 0}
    assert members(from_arrays(tmp_path, arrays).train) == [0]
    graph = from_arrays(tmp_path, arrays, normalise=True, labels="all")
    assert members(graph.train) == [0, 1]
    expected = torch.tensor([[1 / 3, 2 / 3], [-1, 0], [0.75, 0.25], [1, 0], [0, 0]])
    torch.testing.assert_close(graph.features, expected)


def test_a_file_without_a_split_gets_one_within_each_class(tmp_path):
    graph = from_arrays(tmp_path, {"x": np.eye(30), "y": np.arange(30) // 20, "edges": PAIRS})
    counts = [graph.labels[m].bincount().tolist() for m in (graph.train, graph.validation)]
    assert counts == [[12, 6], [4, 2]]
    assert (graph.train.int() + graph.validation + graph.test == 1).all()


def test_the_generated_graph_is_sparse_homophilous_and_says_what_it_is(tmp_path):
    graph = DATASETS.build("generated-graph").load(tmp_path)
    sources, targets = graph.labels[graph.edge_index]
    assert (sources == targets).float().mean() == pytest.approx(0.8 + 0.2 / 7, abs=0.04)
    assert graph.features.unique().tolist() == [0, 1]
    assert graph.features.sum(1).max() <= 16
    assert "generated" in graph.credit
    assert graph.digest() == DATASETS.build("generated-graph").load(tmp_path).digest()
    assert graph.digest() != DATASETS.build("generated-graph", seed=1).load(tmp_path).digest()


def test_cora_equals_pygs_and_loading_writes_nothing(tmp_path, public_data):
    from torch_geometric.datasets import Planetoid

    shutil.copytree(public_data("Cora/raw"), tmp_path / "Cora" / "raw")
    before = sorted(tmp_path.rglob("*"))
    graph = DATASETS.build("Cora").load(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before
    (reference,) = Planetoid(str(tmp_path), "Cora")
    assert torch.equal(graph.features, reference.x)
    assert torch.equal(graph.labels, reference.y)
    assert graph.edge_index.T.tolist() == sorted(reference.edge_index.T.tolist())
    assert [int(m.sum()) for m in (graph.train, graph.validation, graph.test)] == [140, 500, 1000]
    assert DATASETS.build("cora", labels="all").load(tmp_path).train.sum() == 1208


def test_a_missing_planetoid_graph_says_where_to_put_it(tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError("no network")

    monkeypatch.setattr("torch_geometric.datasets.Planetoid", offline)
    with pytest.raises(InputError, match=r"no network.*ind\.pubmed\.allx") as error:
        DATASETS.build("pubmed").load(tmp_path)
    assert str(tmp_path / "PubMed" / "raw") in str(error.value)
