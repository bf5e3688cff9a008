"""The sum of examples' gradients, each clipped by itself."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

import meta
from meta import Params
from meta.internals.pytree import tree_leaves
from meta.params import Batch

from ..core.float64 import float64_on_cpu
from ..modalities.examples import Examples
from ..models.penalties import collected_penalties
from ..privacy.mechanisms import clipped

_NUMBERS_IN_A_STACK = 2**22
"""Of the gradients that are held at once, so that memory does not grow with the batch."""
_FEWEST_TO_FACTOR = 2**12

Factors = dict[str, tuple[Tensor, Tensor]]
"""By a weight's name: the gradient at its layer's output, and that layer's input."""
Derivative = Callable[[Batch], tuple[Params, Factors]]


def clipped_sum(
    loss: meta.LossGradient,
    of: Callable[[Batch], Params],
    params: Params,
    examples: Examples,
    clip: float,
    dense: Collection[str] = (),
) -> Params:
    """The sum over the examples of `of`, a derivative of `loss` at `params`, each clipped.

    Where `of` is the gradient, `dense` may name its `factorable_weights`.
    """
    trained = loss.trainable(params)
    zeros = {name: torch.zeros_like(weight) for name, weight in trained.items()}
    if _can_stack(loss, trained, examples):
        each: Derivative = (
            partial(_factored, loss, params, dense) if dense else lambda one: (of(one), {})
        )
        held = sum(weight.numel() for name, weight in trained.items() if name not in dense)
        size = max(_NUMBERS_IN_A_STACK // max(held, 1), 2)
        with suppress(RuntimeError):  # The loop serves a model that vmap cannot run.
            stacks = zip(*(tensor.split(size) for tensor in examples.batch()), strict=True)
            return reduce(_plus, (_stacked_sum(each, stack, clip) for stack in stacks), zeros)
    singles = map(of, _singly(examples))
    bounded = (clipped({name: g.to_dense() for name, g in one.items()}, clip) for one in singles)
    return reduce(_plus, bounded, zeros)


def _singly(examples: Examples) -> Iterator[Batch]:
    """Cut from the whole batch where that can be, since a defence may have blended it."""
    cuts = [slice(at, at + 1) for at in range(len(examples))]
    if cuts and isinstance(examples.batch()[0], Tensor):
        inputs, targets = examples.batch()
        return ((inputs[cut], targets[cut]) for cut in cuts)
    return map(examples.batch, cuts)


def _can_stack(loss: meta.LossGradient, trained: Params, examples: Examples) -> bool:
    """Stacked, a buffer would get a value for each example, and 16 bits would blur the bound."""
    is_wide = all(weight.itemsize >= 4 for weight in trained.values())
    if len(examples) < 2 or loss.buffers or not is_wide:
        return False
    return all(isinstance(part, Tensor) for part in examples.batch())


def _plus(total: Params, more: Params) -> Params:
    return total | {name: total[name] + tensor for name, tensor in more.items()}


def _stacked_sum(of: Derivative, batch: Batch, clip: float) -> Params:
    whole, factors = torch.vmap(of, randomness="different")(tuple(t.unsqueeze(1) for t in batch))
    norms = [*map(_norms, whole.values()), *(_norms(a) * _norms(b) for a, b in factors.values())]
    with float64_on_cpu(norms[0].device):
        scale = clip / torch.stack(norms).double().norm(dim=0).clamp(min=clip)
        if not scale.all():
            raise RuntimeError("A norm overflowed, and the loop takes it in float64.")
        sums = {name: torch.tensordot(scale.to(g), g, 1) for name, g in whole.items()}
        return sums | {name: (a.T * scale.to(a)) @ b for name, (a, b) in factors.items()}


def _norms(stack: Tensor) -> Tensor:
    return torch.linalg.vector_norm(stack.reshape(len(stack), -1), dim=1)


def factorable_weights(loss: meta.LossGradient, params: Params, examples: Examples) -> list[str]:
    """The large weights whose one use is by a dense layer, on one row of each example.

    An example's gradient by such a weight is an outer product. The norms and the weighted sum
    follow from its two factors, so it is never built (Goodfellow, "Efficient Per-Example Gradient
    Computations", 2015).
    """
    trained = loss.trainable(params)
    large = {n: w for n, w in trained.items() if w.dim() == 2 and w.numel() >= _FEWEST_TO_FACTOR}
    if not (large and _can_stack(loss, trained, examples)):
        return []
    with suppress(RuntimeError), torch.enable_grad():  # It raises under a `torch.func` transform.
        watched = {name: weight.detach().requires_grad_() for name, weight in large.items()}
        probes = {name: w.new_zeros(len(w), requires_grad=True) for name, w in large.items()}
        with _Taps(watched, probes, detach=True) as taps, collected_penalties() as penalties:
            outputs = tree_leaves(loss.monkey(examples.batch(slice(1))[0], params | watched))
        if not all(isinstance(output, Tensor) for output in outputs):
            return []
        sums = [output.sum() for output in (*outputs, *penalties)]
        others = torch.autograd.grad(sums, [*watched.values()], allow_unused=True)
        return [n for n, g in zip(watched, others, strict=True) if g is None and n in taps.inputs]
    return []


def _factored(
    loss: meta.LossGradient, params: Params, dense: Collection[str], example: Batch
) -> tuple[Params, Factors]:
    weights = {name: params[name] for name in dense}

    def objective(free: Params, probes: Params) -> tuple[Tensor, Params]:
        with _Taps(weights, probes) as taps:
            return loss.loss(params | free, example), taps.inputs

    free = {name: weight for name, weight in loss.trainable(params).items() if name not in dense}
    probes = {name: weight.new_zeros(len(weight)) for name, weight in weights.items()}
    (whole, outputs), inputs = torch.func.grad(objective, (0, 1), has_aux=True)(free, probes)
    if inputs.keys() != weights.keys():
        raise RuntimeError("The model took another path than in its trial.")
    return whole, {name: (outputs[name], inputs[name]) for name in dense}


class _Taps(TorchFunctionMode):
    """At a weight's first use by a dense layer on one row, keep that row and add a probe of zeros.

    The gradient by the probe is that at the layer's output. With `detach`, any gradient that the
    weight still gets comes from another use.
    """

    def __init__(self, weights: Params, probes: Params, detach: bool = False) -> None:
        super().__init__()
        self._names = {id(weight): name for name, weight in weights.items()}
        self._probes, self._detach = probes, detach
        self.inputs: Params = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self._names.get(id(args[1])) if func is F.linear and len(args) > 1 else None
        if name is None or name in self.inputs or args[0].numel() != args[0].shape[-1]:
            return func(*args, **kwargs or {})
        row, weight, *bias = args
        self.inputs[name] = row.flatten().clone()  # The model may go on to write to it.
        weight = weight.detach() if self._detach else weight
        return func(row, weight, *bias, **kwargs or {}) + self._probes[name]
