"""Compile a whole meta-step: trace its forward and backward passes into one graph."""

import random
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..internals import find, pytree, unsupported
from ..ops.dispatch import map_tensors
from ..params import Params
from .snapshot import Snapshot
from .tasks import Chunk, leaves_of

_MOST_GRAPHS = 8
_OPTIONS = {"size_asserts": False}  # Each graph is looked up by its inputs' sizes and strides.


class CompiledSteps:
    """A graph for each shape of chunk and set of settings. Else it warns and runs eagerly."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[Callable[[list[Tensor]], Params], Snapshot]] = {}
        self._failed = False

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code cannot be copied or pickled, so a copy compiles anew.
        return CompiledSteps, ()

    def run(self, step: Callable[[Chunk], Params], chunk: Chunk, learner: nn.Module) -> Params:
        """`step(chunk)`, which may depend on whatever a `Snapshot` of the learner covers."""
        data = leaves_of((chunk.support, chunk.query))
        if not all(isinstance(leaf, Tensor) for leaf in data):
            result = step(chunk)
            self._give_up("the tasks hold objects other than tensors")
            return result

        state = Snapshot(learner)
        inputs = state.tensors + [leaf.contiguous() for leaf in data]
        layout = [(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in inputs]
        nesting = repr(map_tensors(lambda _: 0, (chunk.support, chunk.query)))
        device = inputs[0].device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = tuple(state.constants), chunk.stacked, nesting, autocast, *layout
        if known := self._graphs.get(key):
            return known[0](inputs)

        # An error here is the caller's own, and must not pass for a failure to compile.
        result = step(chunk)
        if len(self._graphs) == _MOST_GRAPHS:
            self._give_up(f"the tasks' shapes or the settings vary in over {_MOST_GRAPHS} ways")
        if self._failed:
            return result
        try:
            self._graphs[key] = _compile(step, chunk, state.tensors, list(result)), state
        except Exception as error:
            self._give_up(f"{type(error).__name__}: {str(error).strip()[:300]}")
        return result

    def _give_up(self, reason: str) -> None:
        if not self._failed:
            warnings.warn(f"compile=True falls back to eager mode: {reason}.", stacklevel=2)
        self._failed = True


def _compile(
    step: Callable[[Chunk], Params], chunk: Chunk, state: list[Tensor], names: list[str]
) -> Callable[[list[Tensor]], Params]:
    # Looked up here, since importing them takes seconds.
    compile_graph = find("torch._inductor.compile")
    make_fx = find("torch.fx.experimental.proxy_tensor.make_fx")
    if compile_graph is None or make_fx is None:
        raise unsupported("Compiling", "make_fx and torch._inductor.compile")

    # Copies, since one tensor passed as both support and query would be traced as one input.
    support, query = pytree.tree_map_only(
        Tensor,
        lambda tensor: tensor.clone(memory_format=torch.contiguous_format),
        (chunk.support, chunk.query),
    )
    example = Chunk(support, query, chunk.positions, chunk.stacked)
    inputs = state + leaves_of((support, query))

    def flat_step(*_: Tensor) -> list[Tensor]:
        # Tracing knows the inputs by identity, so `step` reaches them through its own references.
        return list(step(example).values())

    before = _untraced_generators()
    graph = make_fx(flat_step, decomposition_table=_DECOMPOSITIONS)(*inputs)
    if _untraced_generators() != before:
        raise RuntimeError("a graph would repeat one draw from `random` or NumPy. Draw with torch")
    with torch.no_grad():
        compiled: Any = compile_graph(graph, [x.detach() for x in inputs], _OPTIONS)

    def run(inputs: list[Tensor]) -> Params:
        with torch.no_grad():
            return dict(zip(names, compiled(*inputs), strict=True))

    return run


def _untraced_generators() -> Any:
    numpy_random = sys.modules.get("numpy.random")
    numpy_state = numpy_random.get_state() if numpy_random else ()
    return random.getstate(), [x.tolist() if hasattr(x, "tolist") else x for x in numpy_state]


def _bmm(left: Tensor, right: Tensor) -> Any:
    if 1 in (*left.shape[1:], right.shape[2]):
        # As elementwise work, it fuses with its neighbours.
        return (left.unsqueeze(3) * right.unsqueeze(1)).sum(2)
    if right.stride(0) == 0:
        # In the first step all tasks share their weights, so one large product serves them all.
        return torch.mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    if left.shape[1] == left.shape[2] > right.shape[2] and right.stride(1) == 1:
        # Its readers want the transpose, and a narrow result fills the vector registers badly.
        return torch.bmm(right.mT, left.mT).mT
    return NotImplemented


def _baddbmm(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    return NotImplemented if scales else bias + torch.bmm(left, right)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    operation: decomposition
    for operation, decomposition in (
        (find("torch.ops.aten.bmm.default"), _bmm),
        (find("torch.ops.aten.baddbmm.default"), _baddbmm),
    )
    if operation is not None
}
