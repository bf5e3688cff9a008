"""Sentences for `details["ignored"]`: what an attack was given and did not use.

A poor result says nothing about those parts of a message. Any attack may ignore granted statistics,
what a client algorithm sent beside the update, a defence or compressor that could not be modelled,
and steps or images for which it had no time. A naive attack ignores the whole channel.

- The closed form ignores the channel, every tensor but those of the dense layers that it reads, and
  images that leave no trace in them.
- Matching may ignore norm layers that are under 2% of the weights, all but a wide head, and a
  client algorithm or a defence within the steps that it cannot differentiate. With the surrogate it
  ignores all such code, and the channel of a sum of clients.
- The graph attacks ignore a client algorithm, defences of the batch or the gradient, and any stage
  that does not declare what it does. Where edges cannot be fitted, they also ignore the later
  layers and granted labels. `graph-matching` uses granted labels only to count the nodes.

Each function returns no sentences if there is nothing to say.
"""

from collections.abc import Callable, Collection

import torch

from harness.observation import Observation
from harness.privacy.distortion import Stage

from .derived import sees_update
from .distortion import alters_training, described, stages
from .stand_in import derivation
from .steps import step_count

_MOST_NAMED = 4


def unused_tensors(observation: Observation, used: Collection[str], why: str) -> list[str]:
    unused = [name for name in observation.update if name not in used]
    how_many = f"{len(unused)} of the update's {len(observation.update)} tensors"
    return [f"It did not use {how_many} ({_some(unused)}): {why}."] if unused else []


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
        is_imitated: The attack sends its guess's update through `channel_stand_in`.
        is_replayed: It repeats the client's round, with its algorithm and the defences within.
    """

    def is_modelled(stage: Stage) -> bool:
        if stage.distortion().exact:
            return True
        if alters_training(stage) and not is_replayed:
            return False
        if sees_update(stage):
            return is_imitated and described(stage) not in derivation(observation).obstacles
        return is_replayed or not stage.distortion().unknown

    return _unmodelled(observation, is_modelled)


def undeclared_stages(observation: Observation) -> list[str]:
    """Those that an attack leaves out if it goes by declarations alone, and runs no stand-in."""

    def is_modelled(stage: Stage) -> bool:
        declared = stage.distortion()
        return declared.exact or not (declared.unknown or alters_training(stage))

    return _unmodelled(observation, is_modelled)


def _unmodelled(observation: Observation, is_modelled: Callable[[Stage], bool]) -> list[str]:
    left_out = (stage for stage in stages(observation) if not is_modelled(stage))
    return [f"It did not model {described(stage)}." for stage in left_out]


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
