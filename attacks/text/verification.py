"""Replay finished texts, and compare their gradient with the update.

The comparison covers the last block's trained layers and a classifier's head. Their gradients
depend on every token and target, and they cost little more than a forward pass.
"""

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
from ..effort import Stop
from ..steps import is_linear, step_count
from .rows import head_name
from .spans import Gradients
from .structure import Structure, differentiable
from .texts import batches

_TOLERANCE = 1e-3
_SITES = 5
"""A block's four, and the head's."""


@dataclass(frozen=True)
class Check:
    """`mismatch` is the sine of the widest angle between a layer's gradient and its update."""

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
    seen = _compared(structure, gradients)
    made = _gradient(observation, structure, list(seen), tokens, labels, stop) if seen else []
    if made is None:
        return None
    is_masked, cosines = distortion_of(observation).masked, []
    for own, theirs in zip(made, seen.values(), strict=True):
        sent = own.double() * (theirs != 0) if is_masked else own.double()
        cosines.append(float((sent * theirs).sum() / (sent.norm() * theirs.norm())))
    if not cosines or not all(cosine > 0 for cosine in cosines):
        return Check()
    mismatch = math.sqrt(max(1 - min(cosines) ** 2, 0.0))
    is_replay = step_count(observation) == 1 and is_linear(observation)
    # A few entries that a mask left would fit many texts.
    is_enough = sum(int(theirs.count_nonzero()) for theirs in seen.values()) > 4 * tokens.numel()
    return Check(mismatch, is_replay and is_enough and mismatch < _TOLERANCE)


def _compared(structure: Structure, gradients: Gradients) -> dict[str, Tensor]:
    sites = [site for site in structure.sites if site.layers]
    deep = [site for site in structure.sites[-_SITES:] if site.layers]
    layers = (layer for site in sites[-max(len(deep), 2) :] for layer in site.layers)
    seen = {one.name: gradients[one.name] for one in layers if one.name != head_name(structure)}
    largest = max((float(gradient.norm()) for gradient in seen.values()), default=0.0)
    return {name: own for name, own in seen.items() if own.norm() > 1e-5 * largest}


def _gradient(
    observation: Observation,
    structure: Structure,
    names: list[str],
    tokens: Tensor,
    labels: Tensor,
    stop: Stop,
) -> list[Tensor] | None:
    """Up to a factor. It takes a few texts at a time, since padding would treble the work."""
    weights = [structure.model.get_parameter(name) for name in names]
    totals = [torch.zeros_like(weight) for weight in weights]
    loss_fn: LossFunction = observation.loss_fn
    if structure.predicts_tokens and loss_fn is torch.nn.functional.cross_entropy:
        loss_fn = NextToken()
    for index, batch in batches(tokens):
        if stop(0.0):
            return None
        targets, terms = labels[index], len(index)
        if structure.predicts_tokens:
            # A causal model's last token is a target alone.
            targets = targets[:, : batch.shape[1] - 1]
            batch = batch[:, :-1].where(targets != IGNORED, PADDING)
            terms = int((targets != IGNORED).sum())
        with differentiable(weights):
            loss = loss_fn(structure.model(batch), targets)
            grads = torch.autograd.grad(loss, weights, materialize_grads=True)
        for total, grad in zip(totals, grads, strict=True):
            total.add_(grad, alpha=terms)
    return totals
