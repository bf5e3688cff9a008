"""Sentences for `details["ignored"]`: what an attack was given and did not use.

Each function returns none if there is nothing to say.
"""

from collections.abc import Collection

import torch

from harness.channel.compressor import COMPRESSORS, Compressor
from harness.channel.defences import DEFENCES, TRAINING_STAGES, GaussianNoise
from harness.observation import Observation

from .steps import step_count

_MOST_NAMED = 4


def unused_tensors(observation: Observation, used: Collection[str], why: str) -> list[str]:
    unused = [name for name in observation.update if name not in used]
    share = f"{len(unused)} of the update's {len(observation.update)} tensors"
    return [f"It did not use {share} ({_some(unused)}): {why}."] if unused else []


def unused_attachments(observation: Observation, used: Collection[str] = ()) -> list[str]:
    """What came beside the update: granted statistics, and a client algorithm's extras."""
    # A counter, or a buffer that the client left as it was, says nothing of the data.
    unused = [
        name
        for name, after in (observation.statistics or {}).items()
        if name not in used and after.is_floating_point()
        if not torch.equal(after.cpu(), observation.model.get_buffer(name).cpu())
    ]
    kinds = {"the granted statistics": unused, "the client's extras": [*(observation.extras or ())]}
    return [f"It did not use {kind} ({_some(names)})." for kind, names in kinds.items() if names]


def unmodelled_channel(
    observation: Observation, is_imitated: bool, is_replayed: bool = False
) -> list[str]:
    """The stages that an attack leaves out.

    Args:
        observation: Has the channel.
        is_imitated: The attack sends its guess's update through the stand-ins that there are.
        is_replayed: It repeats the client's steps, and so the defences within them.
    """
    channel, sentences = observation.channel, []
    for defence in channel.defences:
        # Noise has no differentiable part, so its stand-in is complete.
        is_known = type(defence) is GaussianNoise or defence.overrides("stand_in")
        misses_update = defence.overrides("apply") and not (is_imitated and is_known)
        if misses_update or (defence.overrides(*TRAINING_STAGES) and not is_replayed):
            sentences.append(f"It did not model the defence {DEFENCES.name_of(defence)!r}.")
    compressor = channel.compressor
    methods = "imitate", "imitate_all", "stand_in"
    is_known = any(getattr(type(compressor), m) is not getattr(Compressor, m) for m in methods)
    if not (compressor.lossless or (is_imitated and is_known)):
        sentences.append(f"It did not model the compressor {COMPRESSORS.name_of(compressor)!r}.")
    return sentences


def left_for_time(observation: Observation, attacked: Observation) -> list[str]:
    """What `attacked`, a smaller form of `observation` that fits the time, leaves out."""
    sentences, steps = [], step_count(observation)
    if step_count(attacked) < steps:
        sentences.append(f"For lack of time, it took the client's {steps:,} steps for one.")
    count, tried = (getattr(one.inputs, "count", 0) for one in (observation, attacked))
    if tried < count:
        sentences.append(
            f"For lack of time, it attempted {tried:,} of the {count:,} images, and left the rest "
            "grey. Raise seconds to attempt them all."
        )
    return sentences


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
