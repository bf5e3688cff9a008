"""Take the certified examples out of a message, and put them back beside the others."""

from dataclasses import replace

import torch
from scipy.optimize import linear_sum_assignment

from harness.models.copying import copy_model
from harness.observation import Observation

from ..attack import Reconstruction
from ..images.gradients import mean_gradient, unshifted_update
from ..replay import Replay
from ..steps import step_count
from .low_rank import LowRank
from .reading import Reading

_SUBTRACTED = 0.01


def without_certified(
    observation: Observation, reading: Reading, solved: Reconstruction
) -> Observation | None:
    """The gradient of the examples that follow the certified ones in `solved`.

    It covers the tensors from the layer on, for which exact features are enough. None where the
    examples' parts do not add up, as over several steps, under dropout or under clipping.
    """
    layer, count, known = reading.layer, len(solved.inputs), solved.details["certified"]
    if not 0 < known < count or step_count(observation) > 1:
        return None
    model, like = copy_model(observation.model), next(observation.model.parameters())
    examples = layer.domain.examples(
        solved.inputs[:known].to(like), solved.labels[:known].to(like.device)
    )
    with torch.no_grad(), layer.taking(model, reading.split.features[:known, :-1]):
        theirs = Replay(observation, model=model).gradient(examples)
    update = unshifted_update(observation)
    rest = {
        name: (count * mean_gradient(observation, name, count, update) - known * own).to(own)
        / (count - known)
        for name, own in theirs.items()
        if own.any()
    }
    if not rest.keys() >= {*layer.names}:
        return None
    left = torch.column_stack([rest[name] for name in layer.names]).double().cpu()
    if not left.any() or LowRank.of(left, count - known).residual > _SUBTRACTED:
        return None
    return Observation.from_gradient(
        observation.model,
        rest,
        observation.inputs.with_count(count - known),
        labels=None if observation.labels is None else solved.labels[known:],
        loss_fn=observation.loss_fn,
    )


def joined(solved: Reconstruction, rest: Reconstruction) -> Reconstruction:
    """The certified examples of `solved`, and then `rest`. The mismatch is still the old one."""
    known = solved.details["certified"]
    return replace(
        solved,
        inputs=torch.cat([solved.inputs[:known], rest.inputs.to(solved.inputs)]),
        labels=torch.cat([solved.labels[:known], rest.labels.to(solved.labels)]),
        details=solved.details
        | {
            "rest": rest.method,
            "certified": known + rest.details.get("certified", 0),
            "verified": rest.details.get("verified", False),
            "interrupted": rest.details["interrupted"],
        },
    )


def with_certified(
    matched: Reconstruction, solved: Reconstruction, certified: torch.Tensor
) -> Reconstruction:
    """`matched`, with each certified example in place of the guess that is nearest to it."""
    inputs, labels, sure = matched.inputs.clone(), matched.labels.clone(), solved.inputs[certified]
    distances = torch.cdist(sure.flatten(1).float(), inputs.flatten(1).float())
    places = torch.from_numpy(linear_sum_assignment(distances)[1])
    inputs[places] = sure.to(inputs)
    if labels.shape == solved.labels.shape:
        labels[places] = solved.labels[certified].to(labels)
    details = matched.details | {"certified": len(sure)}
    return replace(matched, inputs=inputs, labels=labels, details=details)
