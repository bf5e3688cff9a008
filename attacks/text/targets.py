"""The targets of texts that are known: their labels, or the token that ended each.

With the texts, the inputs of the deepest trained layer are known, and least squares splits its
gradient into each token's errors. Those are a linear function of the errors at the model's output.
"""

from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import normalize

from harness.observation import Observation

from ..effort import Stop
from ..images.errors import errors_under
from ..images.targets import is_cross_entropy
from ..layers.task_targets import targets_for
from ..steps import step_count
from .rows import head_name
from .spans import Gradients
from .structure import Layer, Structure, differentiable, recording
from .texts import batches

_MOST_VALUES = 2**27
"""In the Jacobians of the outputs by the deepest layer's."""
_DRIFT = 0.02
_STEPS = 40
_TEXTS_AT_ONCE = 64
_CLEARLY_BETTER = 0.2
"""The margin, in cosine, by which another last token must beat the end token."""


def deepest_layer(structure: Structure, gradients: Gradients) -> Layer | None:
    """Other than a head that scores the vocabulary."""
    layers = (layer for site in reversed(structure.sites) for layer in reversed(site.layers))
    head = head_name(structure)
    return next((one for one in layers if one.name != head and gradients.of(one).any()), None)


def labels_of(
    observation: Observation, structure: Structure, gradients: Gradients, tokens: Tensor, stop: Stop
) -> Tensor | None:
    """One for each text, in the form that the loss takes. Granted labels are only put in order."""
    layer, probed = deepest_layer(structure, gradients), structure.logits
    is_rows = isinstance(probed, Tensor) and probed.dim() == 2
    if layer is None or not is_rows:
        return None
    units = layer.by_input(layer.module.weight).shape[1]
    if int((tokens >= 0).sum()) * units * probed.shape[1] > _MOST_VALUES:
        return None
    outputs, inputs, jacobians = {}, {}, {}
    for index, batch in batches(tokens):
        if stop(0.0):
            return None
        with (
            differentiable([layer.module.weight]),
            recording([layer.module]) as calls,
        ):
            logits = structure.model(batch)
            columns = [_back(column.sum(), calls[0].output) for column in logits.T]
        taken = calls[0].input.detach().reshape(len(batch), -1, calls[0].input.shape[-1])
        sent = torch.stack(columns, -1).reshape(*taken.shape[:2], -1, len(columns))
        for at, text in enumerate(index.tolist()):
            live = sent[at].flatten(1).any(1)
            outputs[text], inputs[text] = logits[at].detach(), taken[at, live]
            jacobians[text] = sent[at, live].flatten(0, 1)
    texts = range(len(tokens))
    errors = _errors(gradients.of(layer), [inputs[text] for text in texts])
    at_outputs = [_solved(jacobians[text], errors[text].reshape(-1, 1))[:, 0] for text in texts]
    scores = torch.stack([outputs[text] for text in texts])
    return _explaining(observation, scores, len(tokens) * torch.stack(at_outputs).float())


@torch.enable_grad()
def _explaining(observation: Observation, outputs: Tensor, errors: Tensor) -> Tensor | None:
    loss_fn = observation.loss_fn
    if observation.labels is not None:
        granted = observation.labels.cpu()
        sent = [errors_under(loss_fn, outputs, one.expand(granted.shape)) for one in granted]
        distances = torch.stack([(own.view_as(errors) - errors).norm(dim=1) for own in sent], 1)
        return granted[linear_sum_assignment(distances.square().nan_to_num().numpy())[1]]
    if is_cross_entropy(loss_fn, outputs.shape[1], outputs):
        return errors.argmin(1)
    return targets_for(loss_fn, outputs, errors, 0.0 if step_count(observation) == 1 else _DRIFT)


def last_tokens(
    structure: Structure, gradients: Gradients, tokens: Tensor, end: int | None, stop: Stop
) -> Tensor | None:
    """The target at each text's end. It was no layer's input with an error, so no span holds it.

    The errors at the head's input are `W^T p - W[target]`. Conjugate gradients finds them from the
    deepest layer's. `end`, the end token, is preferred.
    """
    layer, head = deepest_layer(structure, gradients), structure.calls[-1].module
    if layer is None or head_name(structure) is None:
        return None
    passes, inputs = [], []
    for index, batch in batches(tokens):
        if stop(0.0):
            return None
        # Only that kernel can be differentiated twice.
        with (
            differentiable([layer.module.weight]),
            sdpa_kernel(SDPBackend.MATH),
            recording([layer.module]) as calls,
        ):
            (features,) = structure.inputs_for([head], batch)
            ends = torch.arange(len(batch)), (batch >= 0).sum(1) - 1
            passes.append((index, ends, features[ends], calls[0].output))
        taken = calls[0].input.detach().reshape(*batch.shape, -1)
        inputs += [own[text >= 0] for own, text in zip(taken, batch, strict=True)]
    errors = iter(_errors(gradients.of(layer), inputs))
    pushes = []
    for index, ends, features, gave in passes:
        wanted = normalize(torch.stack([next(errors)[-1] for _ in index]), eps=1e-100).float()
        pushes.append(normalize(_pushes(features, gave, ends, wanted, stop)))
    numbers, _, last_features, _ = zip(*passes, strict=True)
    parts = (torch.cat(part).detach().split(_TEXTS_AT_ONCE) for part in (last_features, pushes))
    found = [_best_target(head, own, push, end) for own, push in zip(*parts, strict=True)]
    return torch.cat(found)[torch.cat(numbers).argsort()]


def _best_target(head: Any, features: Tensor, pushes: Tensor, end: int | None) -> Tensor:
    weight = head.weight
    expected = head(features).softmax(1) @ weight
    cosines = (pushes * expected).sum(1, keepdim=True) - pushes @ weight.T
    cosines /= torch.cdist(expected, weight).clamp(min=1e-6)
    if end is not None:
        cosines[:, end] += _CLEARLY_BETTER
    return cosines.argmax(1)


@torch.enable_grad()
def _pushes(features: Tensor, gave: Tensor, ends: Any, wanted: Tensor, stop: Stop) -> Tensor:
    """For each text, the errors at `features` that send back `wanted` to the end of `gave`."""
    push = torch.zeros_like(features, requires_grad=True)
    (sent,) = torch.autograd.grad(features, gave, push, create_graph=True)
    sent = sent.reshape(len(features), -1, sent.shape[-1])[ends]

    def back(errors: Tensor) -> Tensor:
        return _back(features, gave, errors).reshape(len(features), -1, sent.shape[-1])[ends]

    def squared(rows: Tensor) -> Tensor:
        return rows.square().sum(1, keepdim=True).clamp(min=1e-30)

    solution, rest = torch.zeros_like(push), wanted
    step = slope = _back(sent, push, rest)
    least = 1e-5 * squared(slope)
    for _ in range(_STEPS):
        if (squared(slope) < least).all() or stop(0.0):
            break
        change = back(step)
        size = squared(slope) / squared(change) * (squared(slope) >= least)
        solution, rest = solution + size * step, rest - size * change
        before, slope = slope, _back(sent, push, rest)
        step = slope + squared(slope) / squared(before) * step
    return solution


def _back(outputs: Tensor, inputs: Tensor, errors: Tensor | None = None) -> Tensor:
    return torch.autograd.grad(outputs, inputs, errors, retain_graph=True, materialize_grads=True)[
        0
    ]


def _errors(gradient: Tensor, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    """For each group of a layer's inputs, the errors with which they all give its gradient."""
    return _solved(torch.cat(inputs).T, gradient).split([len(own) for own in inputs])


def _solved(matrix: Tensor, wanted: Tensor) -> Tensor:
    """Least squares, with a ridge at the level of float32's rounding."""
    matrix = matrix.double()
    is_tall = len(matrix) >= matrix.shape[1]
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    gram.diagonal().add_(1e-12 * float(gram.trace()) + 1e-100)
    if is_tall:
        return torch.linalg.solve(gram, matrix.T @ wanted)
    return matrix.T @ torch.linalg.solve(gram, wanted)
