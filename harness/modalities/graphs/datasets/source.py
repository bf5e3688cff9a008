"""The settings that all graph datasets share, and the checks that they all pass."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from ....core.errors import InputError
from ....core.randomness import numpy_stream
from ....data.dataset import SPLIT_NAMES, Dataset
from ....tasks.task import IGNORED
from ..data import VICTIM_NODES, GraphData


@dataclass(frozen=True, eq=False)
class RawGraph:
    """A graph as a reader found it.

    Attributes:
        edges: Sources above targets, as node numbers.
        labels: Class numbers, or `IGNORED`.
        splits: A mask for each of "train", "validation" and "test" that the source gives.
        directed: If not, every edge also runs the other way.
    """

    features: np.ndarray
    edges: np.ndarray
    labels: np.ndarray
    class_names: Sequence[str]
    splits: Mapping[str, np.ndarray] = field(default_factory=dict)
    directed: bool = False
    credit: str = ""


class GraphDataset(Dataset):
    """A graph whose nodes are classified. Each client holds some nodes, and the edges among them.

    **Reading.** Repeated edges are merged, and self loops are dropped, since the GAT adds its own.
    Edge weights and attributes are not read, and a node has at most one label. A label that is
    empty, -1, "NA", "NaN", "null" or "?" leaves its node unlabelled. A file with no split gets a
    fixed one: a fifth of each class for validation, a fifth for testing, and the rest for training.
    The whole graph must fit in memory, with dense features.

    **Clients.** A client holds the features of its validation and test nodes, but never their
    labels. Its examples are its training nodes: `max_examples`, batches and personalisation choose
    among those, and keep the whole subgraph. It reports their number to the server, and takes no
    part if it has none. The server scores the test nodes in one pass over the whole graph.

    An edge is cut if no client holds both its ends, and its two directions count as one. Each
    round's line has `edges`, `cut_edges`, `nodes`, `held_nodes` and `shared_nodes`.

    DP-SGD gives no epsilon, since a node also shapes its neighbours' gradients. `clip` then `noise`
    bounds what a client's messages reveal of its subgraph, with the other clients' data and the
    partition held fixed.

    **Defaults.** A graph brings the model `gat`, the partition `metis`, 50 rounds, and one
    full-batch SGD step a round. An attack can replay that without the client's number of nodes,
    which an Observation leaves out. The rest depends on the features, and was chosen on Cora's
    validation nodes:

    - For words as zeros and ones (`cora`, `citeseer` and `generated-graph`), clients use the rate 2
      and the weight decay 0.001, under `fedavg`.
    - For any other scale (`pubmed`, your files, or `normalise`), they use 0.1 and 0.0005, under
      `fedadam` with `eta` 0.03 and `tau` 1e-9. With another strategy, tune the rate yourself.

    Args:
        normalise: Divide each node's features by the sum of their absolute values.
        labels: Train on the "standard" split's labels, or on "all" outside validation and test. On
            Cora that is 140 or 1,208.
    """

    victim_defaults: ClassVar[Mapping[str, Any]] = {
        "examples": VICTIM_NODES,
        "training": {"batch_size": None},
    }
    has_binary_words: ClassVar[bool] = False
    """Whether the features are a few ones among zeros, on which plain averaging is tuned."""

    normalise: bool = False
    labels: Literal["standard", "all"] = "standard"

    @property
    def defaults(self) -> Mapping[str, Any]:  # type: ignore[override]
        common = {"model": {"name": "gat"}, "partition": {"name": "metis"}, "rounds": 50}
        if self.has_binary_words and not self.normalise:
            return {**common, "training": _full_batch_sgd(2.0, decay=0.001)}
        # No one SGD rate suits every scale of features. Adam's does, but on the clients it stays
        # at chance, since each holds few classes and would scale its own gradient up.
        strategy = {"name": "fedadam", "eta": 0.03, "tau": 1e-9}
        return {**common, "training": _full_batch_sgd(0.1, decay=0.0005), "strategy": strategy}

    @abstractmethod
    def read(self, root: Path) -> RawGraph: ...

    def load(self, root: Path) -> GraphData:
        raw = self.read(root)
        features = torch.from_numpy(np.ascontiguousarray(raw.features, dtype=np.float32))
        if self.normalise:
            features = torch.nn.functional.normalize(features.double(), p=1, eps=1e-300).float()
        if len(raw.class_names) < 2:
            raise InputError(
                f"dataset: it takes two classes to classify, and the nodes have "
                f"{len(raw.class_names)}. The label -1 stands for no class."
            )
        train, validation, test = map(torch.from_numpy, self._splits(raw))
        edges, labels = torch.from_numpy(_simple_edges(raw)), torch.from_numpy(raw.labels)
        return GraphData(
            features, edges, labels, train, validation, test, raw.class_names, raw.credit
        )

    def _splits(self, raw: RawGraph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labelled = raw.labels != IGNORED
        given = raw.splits or _drawn_splits(raw.labels)
        masks = {name: labelled & given.get(name, False) for name in SPLIT_NAMES}
        for first, second in combinations(masks, 2):
            for node in np.flatnonzero(masks[first] & masks[second])[:1]:
                raise InputError(f"dataset: node {node} is in both {first} and {second}.")
        if self.labels == "all" or "train" not in given:
            masks["train"] = labelled & ~masks["validation"] & ~masks["test"]
        for name in ("train", "test"):
            if not masks[name].any():
                why = "" if raw.splits else " Without a split, a class needs five labelled nodes."
                raise InputError(f"dataset: no labelled node is in the {name} split.{why}")
        return masks["train"], masks["validation"], masks["test"]


def _full_batch_sgd(rate: float, decay: float) -> dict[str, Any]:
    # A replay of one full batch does not need the number of nodes, which is private.
    optimizer = {"optimizer": "sgd", "learning_rate": rate, "weight_decay": decay}
    return {"batch_size": None, "optimizer": optimizer}


def _drawn_splits(labels: np.ndarray) -> dict[str, np.ndarray]:
    """A fifth of each class for validation and a fifth for testing, the same in every run."""
    order = numpy_stream(0, "node split").permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return {"validation": place % 5 == 3, "test": place % 5 == 4}


def _simple_edges(raw: RawGraph) -> np.ndarray:
    edges, count = raw.edges.astype(np.int64), len(raw.labels)
    sources, targets = edges if raw.directed else np.hstack([edges, edges[::-1]])
    keys = np.unique((sources * count + targets)[sources != targets])
    return np.stack(np.divmod(keys, count))
