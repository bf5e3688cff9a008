"""Nested state, such as an optimizer's, as named tensors that safetensors can hold."""

import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meta import Params

_SKELETON = "skeleton"


def pack(tree: Any) -> Params:
    """Dicts, lists and tuples of tensors, arrays and JSON scalars. Another type is a TypeError."""
    tensors: Params = {}

    def leaf(kind: str, tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor
        return {kind: key}

    def describe(node: Any) -> Any:
        if isinstance(node, Tensor):
            return leaf("tensor", node.detach())
        if isinstance(node, np.ndarray | np.generic):
            return leaf("array", torch.from_numpy(np.array(node)))
        if isinstance(node, dict):
            return {"dict": [[describe(key), describe(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": [describe(x) for x in node]}
        if node is None or isinstance(node, bool | int | float | str):
            return node
        raise TypeError(f"A {type(node).__name__} cannot be stored without pickle.")

    skeleton = json.dumps(describe(tree)).encode()
    return tensors | {_SKELETON: torch.frombuffer(bytearray(skeleton), dtype=torch.uint8)}


def unpack(tensors: Params) -> Any:
    """The tree that `pack` was given."""

    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind == "dict":
            return {rebuild(key): rebuild(value) for key, value in content}
        if kind in ("list", "tuple"):
            items = [rebuild(item) for item in content]
            return items if kind == "list" else tuple(items)
        return tensors[content].numpy() if kind == "array" else tensors[content]

    return rebuild(json.loads(tensors[_SKELETON].numpy().tobytes()))
