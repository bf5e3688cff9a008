"""Compare the gradient of finished texts with the update."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.modalities.text.inputs import PADDING
from harness.observation import Observation
from harness.tasks.next_token import NextToken
from harness.tasks.task import IGNORED
from meta.params import LossFunction

from ..distortion import distortion_of
from ..graphs.effort import Stop
from ..steps import is_linear, step_count
from .spans import Gradients
from .structure import Structure
from .texts import batches

_TOLERANCE = 1e-3
"""One wrong token among thousands leaves ten times as much."""


@dataclass(frozen=True)
class Check:
    """`mismatch` is the sine of the angle between the guess's gradient and the observed one."""

    mismatch: float = 1.0
    verified: bool = False


def check(
    observation: Observation,
    structure: Structure,
    gradients: Gradients,
    tokens: Tensor,
    labels: Tensor,
    stop: Stop,
) -> Check | None:
    """None if time ran out. Several steps are taken for one, so their match is rough."""
    made = _gradient(observation, structure, tokens, labels, stop)
    if made is None:
        return None
    is_masked = distortion_of(observation).masked
    product = own_size = seen_size = 0.0
    for name, gradient in made.items():
        seen, own = gradients[name].flatten(), gradient.double().flatten()
        if is_masked:
            own *= seen != 0
        product += float(own @ seen)
        own_size, seen_size = own_size + float(own @ own), seen_size + float(seen @ seen)
    if not (product > 0 and math.isfinite(own_size)):
        return Check()
    mismatch = math.sqrt(max(1 - product / own_size * product / seen_size, 0.0))
    is_replay = step_count(observation) == 1 and is_linear(observation)
    return Check(mismatch, is_replay and mismatch < _TOLERANCE)


def _gradient(
    observation: Observation, structure: Structure, tokens: Tensor, labels: Tensor, stop: Stop
) -> dict[str, Tensor] | None:
    """Up to a factor. It takes a few texts at a time, since padding would treble the work."""
    weights = {name: structure.model.get_parameter(name) for name in observation.update}
    loss_fn: LossFunction = observation.loss_fn
    if structure.predicts_tokens and loss_fn is torch.nn.functional.cross_entropy:
        loss_fn = NextToken()
    for weight in weights.values():
        weight.requires_grad_()
    for index, batch in batches(tokens):
        if stop(0.0):
            return None
        targets, terms = labels[index], len(index)
        if structure.predicts_tokens:
            # A causal model's last token is a target alone.
            targets = targets[:, : batch.shape[1] - 1]
            batch = batch[:, :-1].where(targets != IGNORED, PADDING)
            terms = int((targets != IGNORED).sum())
        with torch.enable_grad():
            (terms * loss_fn(structure.model(batch), targets)).backward()
    return {n: 0 * w.detach() if w.grad is None else w.grad.to_dense() for n, w in weights.items()}
