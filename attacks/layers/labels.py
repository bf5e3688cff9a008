"""Read each example's label from its errors at a dense layer."""

from collections.abc import Callable
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from harness.observation import Observation

from ..images.errors import heads_of, joined
from ..images.targets import is_cross_entropy
from ..steps import step_count
from .dense import DenseLayer
from .separation import Split
from .task_targets import targets_for

_DRIFT = 0.02
_MOST_OUTPUTS = 1000
"""Solving for targets takes a backward pass for each output."""


@torch.enable_grad()
def labels_of(
    observation: Observation, layer: DenseLayer, values: Tensor, split: Split
) -> Tensor | None:
    """For each example, the label that sends back errors most like its own."""
    options, loss_fn = observation.labels, observation.loss_fn
    outputs, backward = layer.backward_at(values, split.features[:, :-1])
    errors = split.errors
    if options is None:
        is_logits = isinstance(outputs, Tensor) and outputs.dim() == 2
        if not (is_logits and is_cross_entropy(loss_fn, outputs.shape[1], outputs)):
            if sum(head[0].numel() for head in heads_of(outputs, len(values))) > _MOST_OUTPUTS:
                return None
            at_outputs = _output_errors(outputs, backward, len(values) * errors)
            # Over several steps the errors drift from those at the starting weights.
            drift = 0.0 if step_count(observation) == 1 else _DRIFT
            return targets_for(loss_fn, outputs, at_outputs, drift)
        options = torch.arange(outputs.shape[1])
    options = options.to(values) if options.is_floating_point() else options.to(values.device)
    sent = (
        backward(loss_fn(outputs, option.expand(len(values), *option.shape))) for option in options
    )
    if options.is_floating_point():  # Real targets may differ in the size of their errors alone.
        fits = [-(own - errors).norm(dim=1) for own in sent]
    else:
        fits = [torch.cosine_similarity(own, errors, eps=1e-100) for own in sent]
    fit = torch.stack(fits, 1).nan_to_num()
    if observation.labels is None:
        return fit.argmax(1)
    return options[linear_sum_assignment(fit.numpy(), maximize=True)[1]]


def _output_errors(outputs: Any, backward: Callable[[Tensor], Tensor], errors: Tensor) -> Tensor:
    """The errors at the model's outputs that send back the layer's `errors`, by least squares."""
    rows = joined(heads_of(outputs, len(errors)))
    jacobians = torch.stack([backward(column.sum()) for column in rows.T], 2)
    solved = torch.linalg.lstsq(jacobians, errors[..., None], driver="gelsd").solution
    return solved[..., 0].to(rows)
