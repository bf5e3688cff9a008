"""Record an iteration once as a flat list of kernels, and shed what it does not need."""

import operator
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from meta.internals import find

Function = Callable[..., Sequence[Tensor]]
_OPERATION = find("torch._ops.OpOverload")
_ALIASES = find("torch.ops.aten.detach.default"), find("torch.ops.aten.alias.default")
_ZEROS = (
    find("torch.ops.aten.zeros_like.default"),
    find("torch.ops.aten.zeros.default"),
    find("torch.ops.aten.new_zeros.default"),
)
_ADD = find("torch.ops.aten.add.Tensor")
_CONVOLUTION = find("torch.ops.aten.convolution.default")
_CONVOLUTION_BACKWARD = find("torch.ops.aten.convolution_backward.default")
_ONEDNN_CONVOLUTION = find("torch.ops.aten.mkldnn_convolution.default")


def traced(
    function: Function, sample: Sequence[Tensor], other: Sequence[Tensor]
) -> Function | None:
    """`function` without Python or autograd in it, or None if that would change its results.

    It is recorded on the arguments `sample`, and checked on `other`.
    """
    make_fx = find("torch.fx.experimental.proxy_tensor.make_fx")  # Slow to import.
    if make_fx is None or _OPERATION is None:  # A kernel that is missing just matches no node.
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            module = make_fx(lambda *tensors: list(function(*tensors)))(*sample)
        _simplify(module)
        run = torch.no_grad()(module.forward)
        pairs = zip(run(*other), function(*other), strict=True)
        # Loose, since a ReLU at the edge may fall either way in another order of rounding.
        is_same = all((got - want).norm() <= 1e-2 * want.norm() for got, want in pairs)
    except Exception:  # A model may do anything, such as branch on its data. It then runs plainly.
        return None
    return run if is_same else None


def _simplify(module: fx.GraphModule) -> None:
    graph = module.graph
    for node in list(graph.nodes):
        same = _unchanged_argument(node)
        if same is not None:
            node.replace_all_uses_with(same)
    graph.eliminate_dead_code()
    _fold_constants(module)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.target is _CONVOLUTION_BACKWARD:
            _skip_unused_gradients(node)
        if _takes_slow_kernel(node):
            node.target = _ONEDNN_CONVOLUTION
            image, weight, bias, stride, padding, dilation, _, _, groups = node.args
            node.args = image, weight, bias, padding, stride, dilation, groups
    module.recompile()


def _unchanged_argument(node: fx.Node) -> fx.Node | None:
    """The argument that `node` merely passes on. A double backward adds many zeros."""
    if node.target in _ALIASES:
        return node.args[0]  # type: ignore[return-value]
    if node.target is not _ADD or node.kwargs or any(map(_writes, node.users)):
        return None
    for kept, added in (node.args, node.args[::-1]):
        if not (isinstance(kept, fx.Node) and isinstance(added, fx.Node)):
            return None
        is_zero = added.target in _ZEROS and not any(map(_writes, added.users))
        if is_zero and kept.meta["val"].shape == node.meta["val"].shape:
            return kept
    return None


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, _OPERATION) and node.target._schema.is_mutable


def _fold_constants(module: fx.GraphModule) -> None:
    """Compute now what depends on no argument, such as transposed weights."""
    graph = module.graph
    written = _written(graph)
    values: dict[fx.Node, Tensor] = {}
    for node in list(graph.nodes):
        if node.op == "get_attr":
            values[node] = operator.attrgetter(str(node.target))(module).detach()
            continue
        inputs = node.all_input_nodes
        if node.op != "call_function" or node in written or node.is_impure():
            continue
        if not inputs or not all(one in values and one not in written for one in inputs):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        value = node.target(*args, **kwargs)
        if isinstance(value, Tensor):
            module.register_buffer(f"folded_{node.name}", value)
            with graph.inserting_before(node):
                constant = graph.get_attr(f"folded_{node.name}")
            node.replace_all_uses_with(constant)
            values[constant] = value


def _written(graph: fx.Graph) -> set[fx.Node]:
    """The nodes whose memory some kernel writes to, directly or through a view."""
    written: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_view = isinstance(node.target, _OPERATION) and node.target.is_view
        if _writes(node) or (node in written and (is_view or node.target is operator.getitem)):
            written.update(node.all_input_nodes[:1])
        # Each device has its own: native_batch_norm, cudnn_batch_norm, miopen_batch_norm.
        if str(node.target).endswith("_batch_norm.default") and node.args[5]:
            # In train mode it updates the running statistics, which its schema does not say.
            written.update(one for one in node.args[3:5] if isinstance(one, fx.Node))
    return written


def _takes_slow_kernel(node: fx.Node) -> bool:
    """torch unfolds one small image into a matrix, which takes longer than oneDNN's kernel."""
    if node.target is not _CONVOLUTION or _ONEDNN_CONVOLUTION is None or node.args[6]:
        return False
    result = node.meta["val"]
    is_usable = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_plain = result.device.type == "cpu" and result.dtype == torch.float32 and result.dim() == 4
    is_dense = is_plain and result.is_contiguous(memory_format=torch.channels_last)
    return bool(is_usable and is_dense and len(result) == 1)


def _skip_unused_gradients(node: fx.Node) -> None:
    used = {user.args[1] for user in node.users}
    node.args = (*node.args[:-1], [at in used for at in range(3)])
