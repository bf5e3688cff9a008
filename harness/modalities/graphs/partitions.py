"""Ways to share a graph's nodes out that follow its edges."""

import numpy as np
from pydantic import PositiveInt

from ...core.errors import InputError
from ...data.dataset import LoadedData
from ...data.partitions import PARTITIONS, Partition
from .data import GraphData


@PARTITIONS.register("metis")
class Metis(Partition):
    """Parts of about equal size, with few edges between them.

    Args:
        recursive: Bisect recursively instead of cutting k ways at once.
    """

    recursive: bool = False

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        from .metis import metis_parts

        graph = _graph(data, self)
        count, seed = len(graph.labels), int(rng.integers(2**63))
        if clients > count:
            raise InputError(f"clients: {clients} clients cannot share {count} nodes.")
        parts = metis_parts(graph.edge_index, count, clients, recursive=self.recursive, seed=seed)
        ends = parts.bincount(minlength=clients).cumsum(0).numpy()
        return np.split(np.argsort(parts.numpy(), kind="stable"), ends[:-1])


@PARTITIONS.register("neighbourhood")
class Neighbourhood(Partition):
    """Each client holds a breadth-first sample around a training node of its own. They may overlap.

    Samples may also leave nodes out. Where they overlap, an epsilon for each client still bounds
    what that client's messages reveal, but no longer protects a node. One that several clients hold
    shapes the messages of each, and their privacy losses add up. The report says so.

    Args:
        nodes: The size of a sample. It is smaller where the node's component is.
    """

    nodes: PositiveInt = 100

    def split(self, data: LoadedData, clients: int, rng: np.random.Generator) -> list[np.ndarray]:
        graph = _graph(data, self)
        if clients > (labelled := int(graph.train.sum())):
            raise InputError(
                f"clients: {clients} neighbourhoods need a training node each at their centre, and "
                f"the graph has {labelled}."
            )
        return graph.neighbourhoods(clients, self.nodes, rng)


def _graph(data: LoadedData, partition: Partition) -> GraphData:
    if not isinstance(data, GraphData):
        name = PARTITIONS.name_of(partition)
        raise InputError(f"partition: {name!r} follows edges, and this dataset is not a graph.")
    return data
