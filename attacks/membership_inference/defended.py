"""Candidates as the client's defences would have changed them, where its draws play no part."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from harness.channel.defences import Defence
from harness.core.randomness import borrowed_global_generators, torch_stream
from harness.observation import Observation
from meta.params import Batch

from ..distortion import described
from .shown import Shown, Stage

_DRAWS, _EXAMPLES = 8, 2


def batch_stage(observation: Observation, public: Shown) -> Stage | None:
    """None unless the defences of the batch do the same to an example whatever they draw."""
    defences = [d for d in observation.channel.defences if d.overrides("defend_batch")]
    if not defences or any(defence.distortion().mixed for defence in defences):
        return None
    with suppress(Exception):  # A plug-in may raise anything at what it was not written for.
        batch = public.batch(slice(_EXAMPLES))
        first, *others = (_one_by_one(defences, draw, *batch) for draw in range(_DRAWS))
        if all(a.equal(b) for other in others for a, b in zip(first, other, strict=True)):
            return partial(_one_by_one, defences, 0)
    return None


def within_steps(observation: Observation) -> list[str]:
    """A sentence on each defence whose effect on a candidate's gradient the test may miss."""
    return [
        f"The membership test does not replay the client's steps under {described(defence)}."
        for defence in observation.channel.defences
        if defence.overrides("defend_batch", "defend_gradient")
        and (defence.overrides("defend_batch") or not defence.distortion().noise)
    ]


def _one_by_one(defences: Sequence[Defence], draw: int, inputs: Tensor, targets: Tensor) -> Batch:
    """So that each keeps its place, whatever a defence does to the order of a batch."""
    batches, generator = [], torch_stream(draw, "stand-in draws")
    with borrowed_global_generators(draw):
        for batch in zip(inputs.clone().split(1), targets.clone().split(1), strict=True):
            for defence in defences:
                batch = defence.defend_batch(*batch, generator)
            batches.append(batch)
    rows, labels = zip(*batches, strict=True)
    return torch.cat(rows), torch.cat(labels)
