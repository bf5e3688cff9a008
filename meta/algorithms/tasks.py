"""Check a batch of tasks, and cut it into chunks that can each run as one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import is_unpacked
from ..internals import pytree
from ..ops.dispatch import map_tensors
from ..params import Batch

Tasks = Batch | Sequence[Batch]
"""An `(inputs, targets)` pair with a leading task dimension, or a list of per-task pairs."""


@dataclass(frozen=True)
class Chunk:
    """Some tasks, stacked along a leading dimension, or one task without that dimension."""

    support: Batch
    query: Batch
    positions: Sequence[int]
    stacked: bool

    def split(self, size: int) -> Iterator["Chunk"]:
        """Stacks of at most `size` tasks, as even as they can be."""
        count = len(self.positions)
        parts = -(-count // size)
        if parts == 1:
            yield self
            return
        for part in range(parts):
            span = slice(part * count // parts, (part + 1) * count // parts)
            yield Chunk(
                take(self.support, span), take(self.query, span), self.positions[span], True
            )

    def singles(self) -> Iterator["Chunk"]:
        if not self.stacked:
            yield self
            return
        for index, position in enumerate(self.positions):
            yield Chunk(take(self.support, index), take(self.query, index), [position], False)


def take(tree: Any, index: int | slice) -> Any:
    return map_tensors(lambda tensor: tensor[index], tree)


def leaves_of(tree: Any) -> list[Any]:
    """Everything in a nested container but None."""
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, list):
        return [leaf for item in tree for leaf in leaves_of(item)]
    return [leaf for leaf in pytree.tree_leaves(tree) if leaf is not None]


def tensors_of(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Tensor)]


def group(support: Tasks, query: Tasks, model: nn.Module) -> list[Chunk]:
    """Stack the tasks that have equal shapes, and leave the others single."""
    support, query = _opened("support", support, model), _opened("query", query, model)
    supports, queries = _count("support", support), _count("query", query)
    if supports != queries:
        raise ValueError(f"There are {supports} support tasks but {queries} query tasks.")
    if is_stacked(support) and is_stacked(query):
        return [Chunk((support[0], support[1]), (query[0], query[1]), range(supports), True)]

    tasks = list(zip(_listed(support, supports), _listed(query, queries), strict=True))
    alike: dict[Any, list[int]] = {}
    for position, task in enumerate(tasks):
        alike.setdefault(_layout(task) or position, []).append(position)
    chunks = []
    for positions in alike.values():
        members, stacked = [tasks[i] for i in positions], len(positions) > 1
        task = pytree.tree_map(_stack, *members) if stacked else members[0]
        chunks.append(Chunk(task[0], task[1], positions, stacked))
    return chunks


def is_stacked(tasks: Tasks) -> bool:
    if isinstance(tasks, tuple):
        return True
    # A DataLoader collates pairs, and tuples of inputs, into lists. No list of pairs ends so.
    if len(tasks) == 2 and isinstance(tasks[0], list) and isinstance(tasks[1], Tensor):
        return True
    return not any(isinstance(task, tuple | list) for task in tasks)


def lists_tasks(query_inputs: Any, support: Tasks) -> bool:
    """Whether these are each task's inputs, and not a DataLoader's list of stacked positions."""
    if not isinstance(query_inputs, list):
        return False
    collated = isinstance(support, tuple | list) and len(support) == 2 and is_stacked(support)
    return not (
        collated
        and isinstance(support[0], list)
        and all(isinstance(part, Tensor) for part in query_inputs)
    )


def require_pair(role: str, pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        length = f" of length {len(pair)}" if isinstance(pair, tuple | list) else ""
        raise TypeError(
            f"{role} must be an (inputs, targets) pair, not a {type(pair).__name__}{length}."
        )


def _opened(role: str, tasks: Any, model: nn.Module) -> Tasks:
    """The checked pairs, with dicts for mappings that torch cannot look into (`BatchEncoding`)."""
    if not isinstance(tasks, list) or (tasks and is_stacked(tasks)):
        require_pair(role, tasks)
        return _with_dicts(tasks[0]), _with_dicts(tasks[1])
    for position, task in enumerate(tasks):
        require_pair(f"{role}[{position}]", task)
    # A model that takes the mapping whole may use its methods, so it keeps its type.
    return [
        (dict(x) if isinstance(x, Mapping) and is_unpacked(model, x) else x, y) for x, y in tasks
    ]


def _with_dicts(tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return tree
    return pytree.tree_map(lambda x: _with_dicts(dict(x)) if isinstance(x, Mapping) else x, tree)


def _count(role: str, tasks: Tasks) -> int:
    if isinstance(tasks, list):
        sizes = {len(tasks)}
    else:
        leaves = leaves_of(tasks)
        if not leaves or not all(isinstance(leaf, Tensor) and leaf.dim() for leaf in leaves):
            raise TypeError(
                f"{role} must hold tensors with a leading task dimension. "
                "Pass other inputs, such as graphs, as a list of (inputs, targets) pairs."
            )
        sizes = {len(leaf) for leaf in leaves}
    if len(sizes) > 1:
        raise ValueError(f"The {role} tensors disagree on the number of tasks: {sorted(sizes)}.")
    if sizes == {0}:
        raise ValueError(f"{role} holds no tasks.")
    return sizes.pop()


def _listed(tasks: Any, count: int) -> list[Batch]:
    if is_stacked(tasks):
        return [take(tuple(tasks), index) for index in range(count)]
    return [tuple(task) for task in tasks]


def _layout(task: Any) -> Any:
    """What two tasks must share to be stacked, or None if this one cannot be."""
    leaves, structure = pytree.tree_flatten(task)
    present = [leaf for leaf in leaves if leaf is not None]
    if not all(isinstance(leaf, Tensor) and leaf.layout == torch.strided for leaf in present):
        return None
    return str(structure), *(x if x is None else (x.shape, x.dtype, x.device) for x in leaves)


def _stack(*leaves: Any) -> Tensor | None:
    return None if leaves[0] is None else torch.stack(leaves)
