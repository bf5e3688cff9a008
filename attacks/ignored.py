"""Sentences for `details["ignored"]`: what an attack was given and did not use.

Each function returns none if there is nothing to say.
"""

from collections.abc import Collection

import torch

from harness.channel.compressor import COMPRESSORS, Compressor
from harness.channel.defences import DEFENCES, Defence, GaussianNoise
from harness.observation import Observation

from .steps import step_count

_MOST_NAMED = 4


def unused_tensors(observation: Observation, used: Collection[str], why: str) -> list[str]:
    unused = [name for name in observation.update if name not in used]
    share = f"{len(unused)} of the update's {len(observation.update)} tensors"
    return [f"It did not use {share} ({_some(unused)}): {why}."] if unused else []


def unused_statistics(observation: Observation, used: Collection[str] = ()) -> list[str]:
    """A counter, or a buffer that the client left as it was, says nothing of the data."""
    unused = [
        name
        for name, after in (observation.statistics or {}).items()
        if name not in used and after.is_floating_point()
        if not torch.equal(after.cpu(), observation.model.get_buffer(name).cpu())
    ]
    return [f"It did not use the granted statistics ({_some(unused)})."] if unused else []


def unmodelled_channel(observation: Observation, is_imitated: bool) -> list[str]:
    """The stages that an attack leaves out: all, or with `is_imitated` those with no stand-in."""
    channel, sentences = observation.channel, []
    for defence in channel.defences:
        # Noise has no differentiable part, so its stand-in is complete.
        is_known = type(defence) is GaussianNoise or _overrides(defence, Defence, "stand_in")
        if not (is_imitated and is_known):
            sentences.append(f"It did not model the defence {DEFENCES.name_of(defence)!r}.")
    compressor = channel.compressor
    is_known = _overrides(compressor, Compressor, "imitate", "imitate_all", "stand_in")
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


def _overrides(component: object, base: type, *methods: str) -> bool:
    return any(getattr(type(component), name) is not getattr(base, name) for name in methods)


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
