"""Read a folder in the TU format.

Morris et al., "TUDataset: A collection of benchmark datasets for learning with graphs", 2020.
"""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from ....core.cell_text import number
from ....core.errors import InputError
from ....core.memory import check_memory
from ....core.user_files import blamed_on
from ....data.table_files import read_table
from .tu_files import tu_files

_LARGEST_WHOLE = 2**24
"""Tables are read in single precision."""


def read_tu(folder: Path, has_classes: bool) -> list[Data]:
    """Features are the attributes, then each column of labels one-hot. Edges stay as listed."""
    files = _one_dataset(folder)
    # Numbers to predict are the graphs' attributes, if there are any.
    parts = ["graph_labels", "graph_attributes"][:: 1 if has_classes else -1]
    target = next((part for part in parts if part in files), parts[0])
    if missing := [part for part in ("A", "graph_indicator", target) if part.lower() not in files]:
        raise InputError(f"{folder} lacks the file NAME_{missing[0]}.txt of the TU format.")
    targets = _read(files[target])
    graph_of = _numbered(files["graph_indicator"], 1, len(targets), "graph", files[target])[:, 0]
    sizes = graph_of.bincount(minlength=len(targets))
    if not sizes.all():
        raise InputError(
            f"{files['graph_indicator']} gives graph {int(sizes.argmin()) + 1} no node, though "
            f"{files[target].name} lists {len(targets):,} graphs. Is it cut short?"
        )
    edges = _numbered(files["a"], 2, len(graph_of), "node", files["graph_indicator"])
    ends = graph_of[edges]
    if len(crossing := edges[ends[:, 0] != ends[:, 1]] + 1):
        raise InputError(
            f"{files['a']}: The edge {crossing[0].tolist()} joins nodes that "
            f"{files['graph_indicator'].name} puts in different graphs."
        )
    x = _features(files, "node", len(graph_of), files["graph_indicator"])
    edge_attr = _features(files, "edge", len(edges), files["a"])
    nodes, links = (_grouped(owners, len(targets)) for owners in (graph_of, ends[:, 0]))
    place = torch.empty_like(graph_of)
    place[torch.cat(nodes)] = torch.cat([torch.arange(len(own)) for own in nodes])
    return [
        Data(
            x=None if x is None else x[own_nodes],
            edge_index=place[edges[own_edges]].T.contiguous(),
            edge_attr=None if edge_attr is None else edge_attr[own_edges],
            y=y,
            num_nodes=len(own_nodes),
        )
        for own_nodes, own_edges, y in zip(nodes, links, targets, strict=True)
    ]


def _one_dataset(folder: Path) -> dict[str, Path]:
    found = tu_files(folder)
    names = {file.name.lower().removesuffix(f"_{p}.txt") for p in found for file in found[p]}
    if len(names) > 1 or any(len(files) > 1 for files in found.values()):
        raise InputError(
            f"{folder} holds files of several datasets ({', '.join(sorted(names))}). "
            "Give each a folder of its own."
        )
    return {part: files[0] for part, files in found.items()}


def _grouped(owners: Tensor, count: int) -> tuple[Tensor, ...]:
    return owners.argsort(stable=True).split(owners.bincount(minlength=count).tolist())


def _read(path: Path, whole: bool = False) -> Tensor:
    with blamed_on(path):
        table = read_table(path, _has_no_number)
        if short := [row for row, cells in table.title.items() if not _has_no_number(cells)]:
            raise InputError(f"Row {short[0]} has fewer cells than the others.")
        if not len(table):
            raise InputError("It holds no numbers.")
        values = table.numbers(range(table.width))
        if whole and (bad := (values != values.round()) | (abs(values) >= _LARGEST_WHOLE)).any():
            raise InputError(
                f"Row {table.rows[bad.any(1).argmax()]} must hold whole numbers below "
                f"{_LARGEST_WHOLE:,}, and has {values[bad][0]:g}."
            )
    return torch.from_numpy(values.astype(np.int64) if whole else values)


def _has_no_number(cells: list[str]) -> bool:
    """As in a header or a title. Under the wrong separator, a cell is several numbers."""
    return all(math.isnan(number(cell, ".")) and any(map(str.isalpha, cell)) for cell in cells)


def _numbered(path: Path, width: int, count: int, noun: str, source: Path) -> Tensor:
    """Numbers that count from 1 in the file, here from 0."""
    values = _read(path, whole=True)
    if values.shape[1] != width:
        raise InputError(f"{path}: A row must hold {width} numbers, not {values.shape[1]}.")
    if len(outside := values[(values < 1) | (values > count)]):
        raise InputError(
            f"{path} names {noun} {int(outside[0])}, but {source.name} has a row for each of "
            f"{noun}s 1 to {count:,} only."
        )
    return values - 1


def _features(files: dict[str, Path], noun: str, count: int, source: Path) -> Tensor | None:
    blocks = []
    for part, are_labels in ((f"{noun}_attributes", False), (f"{noun}_labels", True)):
        if part in files:
            values = _read(files[part], whole=are_labels)
            if len(values) != count:
                raise InputError(
                    f"{files[part]} has {len(values):,} rows, but {source.name} has {count:,}. "
                    f"Each needs one for every {noun}."
                )
            blocks += [_one_hot(c, files[part]) for c in values.T] if are_labels else [values]
    return torch.cat(blocks, 1) if blocks else None


def _one_hot(labels: Tensor, path: Path) -> Tensor:
    kinds = labels.unique()
    check_memory(
        12 * len(labels) * len(kinds),
        f"{path}: A column for each of its {len(kinds):,} labels",
        "If they are amounts, rename the file to end in _attributes.txt.",
    )
    return (labels[:, None] == kinds).float()
