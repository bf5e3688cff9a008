"""A graph in two CSV files: one of nodes and one of edges."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from ....core.errors import InputError
from ....core.registry import SettingError
from ....core.user_files import blamed_on
from ....data.dataset import DATASETS, data_root
from ....data.paths import DataPath, locate
from .source import GraphDataset, RawGraph

_SUFFIXES = (".csv", ".tsv", ".txt")


@DATASETS.register("graph-csv")
class GraphCSV(GraphDataset):
    """A table of nodes (id, label, perhaps a split, and features) and one of edges between ids.

    These names of columns are known, in any letter case:

    - A node's id, which is any text: `id`, `node_id`, `node`, `paper_id`, `name`, `index`, or a
      first column with no name.
    - Its label: `label`, `class`, `y`, `target`, `category` or `subject`.
    - Its split: `split` or `set` with train, val and test, or the three columns `train_mask`,
      `val_mask` and `test_mask`.
    - Its features are all other columns. They hold numbers, true and false, or yes and no.
    - The ends of an edge: `source` and `target`, `src` and `dst`, `from` and `to`, and the like.
      Without a header, they are the first two columns.

    The files may also end in `.tsv` or `.txt`, and commas, semicolons, tabs, bars and spaces all
    separate. They may be UTF-8, UTF-16 or UTF-32 with a byte-order mark, or Windows-1252, with any
    line ending, and have up to 512 MiB. Blank rows, comments, a title above the table and pandas'
    index column are skipped. The ids `7`, `7.0` and `7.000e+00` are one node. An error names the
    file, and the row as a spreadsheet numbers it.

    Files that could mean two graphs are refused:

    - If two columns could be the labels, as in `id,x,y,target`, set `label_column`.
    - If a column holds row numbers or second ids, list it in `ignore_columns`.
    - If a row of the nodes looks like totals or means, remove it. A real node passes once an edge
      names it.
    - If edges without a header have the shape of a 2 x E array, an adjacency matrix, an adjacency
      list or a numbered list, save one edge a row under `source,target`.
    - If the first row of the edges is `0,1`, which is also pandas' default header, put
      `source,target` above it or in its place. Where the next rows carry on from it, as in a sorted
      list, it is read as an edge, with a warning.

    `GraphDataset` describes `normalise` and `labels`, and how a graph is federated.

    Args:
        path: A folder that holds nodes.csv and edges.csv.
        nodes: With `edges`, the two files, in place of `path`.
        edges: See `nodes`.
        id_column: The column of node ids, if it has no usual name.
        label_column: Likewise, that of the classes.
        ignore_columns: Columns of the nodes that are no features.
        decimal: The decimal mark. It is needed only where every comma could also mark thousands, as
            in `1,250`.
        directed: Keep each edge's direction. Otherwise it runs both ways.
    """

    path: DataPath | None = None
    nodes: DataPath | None = None
    edges: DataPath | None = None
    id_column: str | None = None
    label_column: str | None = None
    ignore_columns: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    directed: bool = False

    @field_validator("ignore_columns", mode="before")
    @classmethod
    def _one_or_more(cls, names: Any) -> Any:
        return names.split(",") if isinstance(names, str) else names

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if [self.nodes is None, self.edges is None] != [self.path is not None] * 2:
            raise SettingError("path", "give either a folder, or the files nodes and edges.")
        return self

    @classmethod
    def recognise(cls, value: Any) -> "GraphCSV | None":
        if isinstance(value, str | Path) and value:
            with suppress(InputError, OSError):
                folder = locate(Path(value), data_root())
                if _named(folder, "nodes") or _named(folder, "edges"):
                    return cls(path=value)
        return None

    def read(self, root: Path) -> RawGraph:
        # Imported late, so that a run on other data does not wait for pandas.
        from .csv_edges import read_edges
        from .csv_nodes import read_nodes, refuse_summary_row

        nodes_file, edges_file = (self._file(root, stem) for stem in ("nodes", "edges"))
        with blamed_on(nodes_file):
            nodes = read_nodes(
                nodes_file, self.id_column, self.label_column, self.ignore_columns, self.decimal
            )
        with blamed_on(edges_file):
            edges = read_edges(edges_file, nodes.ids, self.directed)
        with blamed_on(nodes_file):
            refuse_summary_row(nodes, edges)
        return RawGraph(
            nodes.features, edges, nodes.labels, nodes.class_names, nodes.splits, self.directed
        )

    def _file(self, root: Path, stem: str) -> Path:
        if self.path is None:
            return locate(getattr(self, stem), root)
        folder = locate(self.path, root)
        found = _named(folder, stem)
        if len(found) != 1:
            listed = " and ".join(path.name for path in found) or "none"
            raise InputError(f"{folder} must be a folder with one {stem}.csv, and has {listed}.")
        return found[0]


def _named(folder: Path, stem: str) -> list[Path]:
    names = [stem + suffix for suffix in _SUFFIXES]
    return sorted(path for path in folder.glob("*") if path.name.lower() in names)
