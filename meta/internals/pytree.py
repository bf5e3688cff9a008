"""Torch's functions on nested containers. The fallbacks know dicts, lists and tuples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .lookup import find, trial


@dataclass(frozen=True)
class _Structure:
    kind: Any
    keys: tuple[Any, ...]
    children: tuple["_Structure | None", ...]


def _flatten(tree: Any) -> tuple[list[Any], Any]:
    if not isinstance(tree, dict | list | tuple) or _is_opaque_tuple(tree):
        return [tree], None
    parts = [_flatten(child) for child in (tree.values() if isinstance(tree, dict) else tree)]
    keys = tuple(tree) if isinstance(tree, dict) else ()
    structure = _Structure(type(tree), keys, tuple(child for _, child in parts))
    return [leaf for leaves, _ in parts for leaf in leaves], structure


def _is_opaque_tuple(tree: Any) -> bool:
    return isinstance(tree, tuple) and type(tree) is not tuple and not hasattr(tree, "_make")


def _unflatten(leaves: Iterable[Any], structure: Any) -> Any:
    def build(node: _Structure | None, rest: Iterator[Any]) -> Any:
        if node is None:
            return next(rest)
        items = [build(child, rest) for child in node.children]
        if not issubclass(node.kind, dict):
            return getattr(node.kind, "_make", node.kind)(items)
        result = node.kind()
        for key, item in zip(node.keys, items, strict=True):
            result[key] = item
        return result

    return build(structure, iter(leaves))


def _map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    columns = [leaves]
    for other in others:
        column, other_structure = tree_flatten(other)
        if other_structure != structure:
            raise ValueError("The containers differ in their types, lengths or keys.")
        columns.append(column)
    return tree_unflatten([function(*row) for row in zip(*columns, strict=True)], structure)


tree_flatten: Callable[[Any], tuple[list[Any], Any]] = find("torch.utils._pytree.tree_flatten")
tree_unflatten: Callable[[Any, Any], Any] = find("torch.utils._pytree.tree_unflatten")
tree_map: Callable[..., Any] = find("torch.utils._pytree.tree_map")


@trial
def _round_trips() -> bool:
    tree = {"b": (1, None), "a": [2]}
    leaves, structure = tree_flatten(tree)
    paired = tree_map(lambda first, _: first, tree, tree)
    return leaves == [1, None, 2] and tree_unflatten(leaves, structure) == tree == paired


if not _round_trips():
    tree_flatten, tree_unflatten, tree_map = _flatten, _unflatten, _map


def tree_leaves(tree: Any) -> list[Any]:
    return tree_flatten(tree)[0]


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, kind) else leaf, tree)
