"""The edges in a table, and the layouts that could be mistaken for a list of them."""

import re
import warnings
from collections import Counter
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from ....core.cell_text import column_key, whole_number
from ....core.errors import InputError
from ....data.table_files import Table, read_table

_ENDS = (
    *(("source", "target"), ("sourceid", "targetid"), ("source", "destination")),
    *(("src", "dst"), ("srcid", "dstid"), ("src", "dest"), ("src", "tgt")),
    *(("from", "to"), ("fromid", "toid"), ("fromnodeid", "tonodeid"), ("start", "end")),
    *(("node1", "node2"), ("id1", "id2"), ("u", "v"), ("citing", "cited")),
)
_UNKNOWN = -1
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_REMEDY = "Save one edge a row, under the header source,target."


class NodeIds:
    """Node numbers by id. A whole number may be spelt another way, if it fits one node alone."""

    def __init__(self, table: Table, column: int) -> None:
        self.numbers: dict[str, int] = {}
        for node, text in enumerate(table.texts(column)[0]):
            if not text:
                raise InputError(f"Row {table.rows[node]} has no id.")
            if (first := self.numbers.setdefault(text, node)) != node:
                raise InputError(
                    f"Row {table.rows[node]} repeats the id {text!r} of row {table.rows[first]}."
                )

    @cached_property
    def _by_value(self) -> dict[int, int]:
        values = [whole_number(text) for text in self.numbers]
        uses = Counter(values)
        return {v: node for node, v in enumerate(values) if v is not None and uses[v] == 1}

    def find(self, texts: np.ndarray | list[str]) -> np.ndarray:
        """The number of each node, or -1."""
        texts = np.asarray(texts, object)
        codes, distinct = pd.factorize(texts.ravel())
        return np.array(list(map(self._find, distinct)), np.int64)[codes].reshape(texts.shape)

    def _find(self, text: str) -> int:
        if text in self.numbers:
            return self.numbers[text]
        value = whole_number(text)
        return _UNKNOWN if value is None else self._by_value.get(value, _UNKNOWN)


def read_edges(path: Path, ids: NodeIds, directed: bool) -> np.ndarray:
    """Sources above targets, as node numbers."""
    table = read_table(path, lambda cells: bool(_named_ends(cells)))
    if table.header is None:
        return _without_header(path, table, ids, directed)
    ends = _named_ends(table.header)
    if (ids.find([table.header[at] for at in ends]) != _UNKNOWN).all():
        raise InputError(
            f"It is unclear whether {', '.join(table.header)} is a header or an edge. Start the "
            "file with the header source,target."
        )
    for row, cells in table.title.items():
        if len(cells) > max(ends) and (ids.find(cells)[list(ends)] != _UNKNOWN).all():
            raise InputError(f"Row {row} is an edge above the header. Move the header to the top.")
    texts = table.texts(*ends)
    return _known(ids.find(texts), texts, table.rows)


def _named_ends(header: list[str]) -> tuple[int, ...]:
    keys = [column_key(cell) for cell in header]
    pair = next((pair for pair in _ENDS if set(pair) <= set(keys)), ())
    return tuple(map(keys.index, pair))


def _known(edges: np.ndarray, texts: np.ndarray, rows: np.ndarray, hint: str = "") -> np.ndarray:
    if (edges == _UNKNOWN).any():
        edge, end = np.argwhere(edges.T == _UNKNOWN)[0]
        text = texts[end, edge]
        cause = f"the unknown node {text!r}" if text else "only one end of an edge"
        raise InputError(f"Row {rows[edge]} names {cause}.{hint if edge == 0 else ''}")
    return edges


def _without_header(path: Path, table: Table, ids: NodeIds, directed: bool) -> np.ndarray:
    for row, (text,) in table.title.items():
        if (ids.find([text]) != _UNKNOWN).all() or (ids.find(text.split()) != _UNKNOWN).all():
            raise InputError(f"Row {row} names only one end of an edge, {text!r}. {_REMEDY}")
    texts = table.texts(*range(table.width)) if len(table) else np.empty((1, 0), object)
    is_edge = ~_comments(texts[0], ids)
    if not is_edge.any():
        raise InputError("It is empty. A graph with no edges needs the header source,target.")
    texts, rows = texts[:, is_edge], table.rows[is_edge]
    texts = texts[(texts != "").any(1)]
    if len(texts) == 1:
        raise InputError(f"Row {rows[0]} names only one end of an edge. {_REMEDY}")
    nodes = ids.find(texts)
    if layout := _other_layout(texts, nodes, len(ids.numbers)):
        raise InputError(f"It has no header, and looks like {layout}. {_REMEDY}")
    has_index = texts[0, 0] == "" and len(texts) > 2
    if texts[int(has_index) :, 0].tolist() == [str(at) for at in range(len(texts) - has_index)]:
        if has_index or (nodes[:2, 0] == _UNKNOWN).any():
            ends = np.s_[int(has_index) : 2 + has_index, 1:]
            return _known(nodes[ends], texts[ends], rows[1:])
        _doubt_column_numbers(path, rows[0], nodes[:2], directed)
    hint = " If it is a header, call the columns source and target."
    return _known(nodes[:2], texts, rows, hint)


def _comments(first_cells: np.ndarray, ids: NodeIds) -> np.ndarray:
    """Marks the rows that start with # or %, unless ids start so too."""
    in_ids = {text[0] for text in ids.numbers}
    codes, texts = pd.factorize(first_cells)
    is_comment = [
        text.startswith(("#", "%"))
        and text not in ids.numbers
        and not _SPREADSHEET_ERROR.fullmatch(text)
        and (text[0] not in in_ids or not text[1:2].strip())
        for text in texts
    ]
    return np.array(is_comment, bool)[codes]


def _other_layout(texts: np.ndarray, nodes: np.ndarray, node_count: int) -> str | None:
    """What the cells may be, if not edges with weights or other columns after their two ends."""
    width, height = texts.shape
    if width == 2:
        return None
    filled = texts != ""
    if width >= node_count and height - node_count in (0, 1) and filled[:, 1:].all():
        return "an adjacency matrix, with a row and a column for each node"
    if (nodes[filled] == _UNKNOWN).any():
        return None
    if height == 2 and filled.all():
        return "a 2 x E array, with the sources in one row and the targets in the next"
    sources_differ = len(np.unique(nodes[0])) == height
    if filled.all():
        repeats_a_node = (np.diff(np.sort(nodes, 0), axis=0) == 0).any()
        lists_neighbours = (
            sources_differ and not repeats_a_node and (height == node_count or width > 3)
        )
    else:
        lists_neighbours = sources_differ or len(np.unique(filled.sum(0))) > 2
    if lists_neighbours:
        return "an adjacency list, with a node and all its neighbours in each row"
    counts_rows = any(
        all(text == str(at) for at, text in enumerate(texts[0], start)) for start in (0, 1)
    )
    if counts_rows and len(np.unique(nodes[2])) > 1:
        return "a numbered list, whose first column may be the row's number or a source"
    return None


def _doubt_column_numbers(path: Path, row: int, edges: np.ndarray, directed: bool) -> None:
    """The first row is 0,1: an edge, or the header that pandas gives to columns with no name."""
    first, rest = edges[:, :1], edges[:, 1:]
    has_reverse = (rest == first[::-1]).all(0).any()
    if not rest.size or (rest == first).all(0).any() or (has_reverse and not directed):
        return  # The graph is the same either way.
    doubt = (
        f"Row {row} may be an edge from node 0 to node 1, or the column numbers that pandas "
        "writes. Put the header source,target above it or in its place."
    )
    goes_on = np.isin(rest[:, 0], first).any() or (np.diff(edges) >= 0).all(1).any()
    others_run_both_ways = np.array_equal(np.unique(rest, axis=1), np.unique(rest[::-1], axis=1))
    if others_run_both_ways or not (goes_on or has_reverse):
        raise InputError(doubt)
    warnings.warn(f"{path}: {doubt} It is read as an edge.", stacklevel=2)
