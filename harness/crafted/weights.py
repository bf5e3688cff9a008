"""Turn a linear layer into the bins of Fowl et al., without changing the architecture."""

import math
from itertools import dropwhile, islice

import numpy as np
import torch
from torch import Tensor, nn

from meta import Params

from ..core.devices import full_precision
from ..core.errors import InputError
from ..core.randomness import borrowed_torch_generator, derive_seed
from ..modalities.examples import Examples
from ..models.copying import copy_model
from ..models.state import for_training, trainable_parameters
from ..training.local import LocalTraining
from .layers import NEEDS, LinearCall, linear_calls, modules_before, suitable_pair
from .scales import Scales

FEWEST_PUBLIC = 16
_MOST_PUBLIC, _BATCH, _MOST_KNOTS, _MOST_OUTPUTS = 2048, 64, 33, 1000
_OPEN = 0.1
"""The next layer's bias, which holds any ReLU after it open."""


def craft(
    model: nn.Module,
    public: Examples,
    training: LocalTraining | None = None,
    seed: int = 0,
    *,
    count: int | None = None,
) -> Params:
    """Choose weights for `model`, as a malicious server would, so that its update leaks examples.

    Every unit of one linear layer measures the same random projection, and opens at its own public
    quantile. The next layer treats all units alike. So the updates of two adjacent units differ by
    just the examples that fall between their thresholds. It returns values for the trained weights,
    and leaves `model` as it is. `attacks.invert` recognises such weights by itself.

    Args:
        model: Has two linear layers with only a ReLU between them. The earliest such pair is used.
        public: Images or rows like the client's. It needs at least 16, and uses up to 2,048.
            Their labels are not used.
        training: How the client will train. None means that it sends one gradient.
        seed: Fixes the projection.
        count: The most examples that a client holds, if known. Weights for a client that takes
            a single step amplify its examples, and so withstand much more noise.

    Raises:
        InputError: The model has no such layers, or the public examples are too few or all alike.

    Examples:
        >>> from harness import TableExamples, TableInput
        >>> model = nn.Sequential(nn.Linear(8, 100), nn.ReLU(), nn.Linear(100, 2))
        >>> public = TableExamples(torch.randn(500, 8), torch.zeros(500), TableInput(8))
        >>> model.load_state_dict(craft(model, public), strict=False)
        <All keys matched successfully>

    Fowl et al., "Robbing the Fed: Directly Obtaining Private Data in Federated Learning with
    Modified Models", 2022.
    """
    _check(public, count)
    model = for_training(copy_model(model))
    like = next(model.parameters(), torch.empty(0))
    seeded = borrowed_torch_generator(derive_seed(seed, "craft"), like.device)
    with seeded, full_precision(like.device), torch.no_grad():
        chosen = torch.randperm(len(public))[:_MOST_PUBLIC]
        parts = chosen.tensor_split(math.ceil(len(chosen) / _BATCH))
        batches = (public.batch(part)[0].to(like) for part in parts)
        probe = public.batch(chosen[:FEWEST_PUBLIC])[0].to(like)
        first, second = suitable_pair(model, probe)
        scales = Scales(model, training, count)
        front = modules_before(model, probe, first.layer)
        for module in front:
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()  # Random filters keep more of an image than trained ones.
        if scales.drifts and front:
            _shorten_features(model, probe, first, front[-1])
        features = torch.cat([_call(model, batch, first)[0].input for batch in batches])
        features = features.reshape(len(chosen), -1).double()
        rows, biases = _bins(features, first)
        overlap = float((features * features.roll(1, 0)).sum(1).add(1).square().mean().sqrt())

        room = _quieten(model, probe, second, scales.most_gain(overlap))
        column, gain = _column(model, probe, second)
        first.layer.weight.copy_(rows)
        sway = float(column.abs().max()) / room
        inner, outer = scales.of_layers(
            len(rows), overlap, gain, sway, _sensitivity(model, probe, first)
        )
        first.layer.weight.mul_(inner)
        first.layer.bias.copy_(inner * biases)
        second.layer.weight.copy_(outer * column[:, None])
        _check_errors(model, probe, first)
    return {name: weight.detach() for name, weight in trainable_parameters(model).items()}


def _check(public: Examples, count: int | None) -> None:
    if not isinstance(public, Examples):
        raise InputError(
            f"public must be ImageExamples or TableExamples, not a {type(public).__name__}."
        )
    if count is not None and count < 1:
        raise InputError(f"count must be at least 1, not {count}.")
    inputs = public.batch(slice(1))[0] if len(public) else torch.empty(0)
    if not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
        raise InputError(
            "A server that chooses the weights reads images and rows, and these are neither."
        )
    if len(public) < FEWEST_PUBLIC:
        raise InputError(
            f"A server that chooses the weights needs at least {FEWEST_PUBLIC} public examples to "
            f"place its thresholds, and there are {len(public)}."
        )


def _call(model: nn.Module, batch: Tensor, like: LinearCall) -> tuple[LinearCall, Tensor]:
    calls, outputs = linear_calls(model, batch)
    return next(call for call in calls if call.layer is like.layer), outputs


def _shorten_features(model: nn.Module, probe: Tensor, first: LinearCall, last: nn.Module) -> None:
    """Scale the `last` layer before the bins, if that gives their features a length of 1."""

    def length() -> float:
        return float(_call(model, probe, first)[0].input.norm()) / math.sqrt(len(probe))

    weights = list(last.parameters(recurse=False))
    factor, before = 1 / max(length(), 1), [weight.clone() for weight in weights]
    for weight in weights:
        weight.mul_(factor)
    if not math.isclose(length(), 1, rel_tol=0.05):  # A sigmoid, say, does not scale along.
        for weight, value in zip(weights, before, strict=True):
            weight.copy_(value)


def _quieten(model: nn.Module, probe: Tensor, second: LinearCall, most_gain: float) -> float:
    """Make all after the bins nearly constant, and return the bias that `second` is given.

    A third layer is scaled down, so that it passes errors back with a gain of at most `most_gain`.
    """
    later = dropwhile(lambda call: call.layer is not second.layer, linear_calls(model, probe)[0])
    third = next((call.layer.weight for call in islice(later, 1, None)), None)
    bias = _OPEN
    if isinstance(third, nn.Parameter) and third.requires_grad and most_gain < math.inf:
        # Each of the two grows by the other, so they are of one size.
        bias = min(bias, most_gain / math.sqrt(third.shape[1]))
        third.normal_(0, bias)
    second.layer.weight.zero_()
    if second.layer.bias is not None and second.layer.bias.requires_grad:
        second.layer.bias.fill_(bias)
    return bias


def _bins(features: Tensor, call: LinearCall) -> tuple[Tensor, Tensor]:
    """Weights and biases that cut a projection of unit variance into equally likely bins.

    Units below the median open downwards. That halves the examples that pass through a unit, and
    with them the drift and the rounding.
    """
    direction = torch.randn(features.shape[1]).to(features)
    heights = features @ direction
    if not heights.std() > 1e-6 * heights.abs().mean():
        raise InputError(
            f"The public examples give {call.name!r} inputs that are all alike, or not finite, so "
            "no thresholds can tell them apart."
        )
    direction, heights = direction / heights.std(), (heights / heights.std()).cpu()
    # Raw quantiles are spaced unevenly by chance, and uneven bins collide more often. So a few are
    # joined by lines, on the scale on which a normal distribution's would be straight.
    units = call.layer.out_features
    is_lower = torch.arange(units) < units // 2
    scores = torch.special.ndtri((torch.arange(units).double() + is_lower) / units)
    edge = -float(torch.special.ndtri(torch.tensor(2 / len(heights))))
    knots = torch.linspace(-edge, edge, min(_MOST_KNOTS, math.isqrt(len(heights)) // 2)).double()
    excess = heights.quantile(torch.special.ndtr(knots)) - knots
    fitted = scores + torch.from_numpy(np.interp(scores, knots, excess))
    # A little of the normal distribution keeps them apart where many examples are equal.
    thresholds = fitted.lerp(heights.mean() + scores, 0.05)
    signs = (1 - 2 * is_lower).to(direction)
    return signs[:, None] * direction, -signs * thresholds.to(direction)


@torch.enable_grad()
def _column(model: nn.Module, probe: Tensor, second: LinearCall) -> tuple[Tensor, float]:
    """The next layer's one column, and by how much the rest of the model multiplies its errors.

    The column moves each output by its own amount, of a size between 1 and 2. An example's error
    at the bins then names its class, and two examples' errors add up to no class's.
    """
    call, outputs = _call(model, probe, second)
    rows = [
        torch.autograd.grad(output, call.output, retain_graph=True, materialize_grads=True)[0][0]
        for output in outputs[0, :_MOST_OUTPUTS]
    ]
    jacobian = torch.stack(rows).flatten(1).double()
    gain = float(jacobian.square().sum(1).mean().sqrt())
    if not gain > 0:
        raise InputError(
            f"{NEEDS} In this model, no gradient reaches {second.name!r} from the outputs once "
            "its weights are small. A trained bias in that layer would let one through."
        )
    order = torch.arange(len(rows))
    sizes = 1 + 0.9 * (order + torch.rand(len(rows)) / 2) / len(rows)
    moves = (sizes * (-1) ** order).to(jacobian)
    return torch.linalg.pinv(jacobian, rtol=1e-4) @ moves, gain


@torch.enable_grad()
def _sensitivity(model: nn.Module, probe: Tensor, first: LinearCall) -> float:
    """The squared length of the projection's gradient by the weights that make the features."""
    own = set(first.layer.parameters())
    others = [weight for weight in trainable_parameters(model).values() if weight not in own]
    heights = _call(model, probe, first)[0].output[..., 0]
    grads = torch.autograd.grad(heights.flatten()[0], others, allow_unused=True)
    return sum(float(grad.to_dense().square().sum()) for grad in grads if grad is not None)


@torch.enable_grad()
def _check_errors(model: nn.Module, probe: Tensor, first: LinearCall) -> None:
    """The units that an example opens must all get one error, and so must the others."""
    call, outputs = _call(model, probe, first)
    (errors,) = torch.autograd.grad(outputs, call.output, torch.randn_like(outputs))
    errors, heights = errors.flatten(1), call.output.flatten(1)
    alike = torch.where(heights > 0, heights.argmax(1)[:, None], heights.argmin(1)[:, None])
    if not (errors - errors.gather(1, alike)).abs().max() <= 1e-4 * errors.abs().max():
        raise InputError(
            f"{NEEDS} In this model, the output of {first.name!r} also goes elsewhere, as through "
            "a skip connection."
        )
