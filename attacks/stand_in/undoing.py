"""Take a message back through the channel, from its last stage to its first."""

from harness.observation import Observation

from ..distortion import described
from .imitation import has_stand_in, sees_update


def undone(observation: Observation) -> Observation:
    """The message with all that is public and invertible undone, or `observation` if nothing is."""
    return observation


def unmodelled(observation: Observation) -> list[str]:
    """A sentence for each stage that the attacks cannot model."""
    channel = observation.channel
    return [
        f"The attack could not model {described(stage)}, so a failure proves nothing."
        for stage in (*channel.defences, channel.compressor)
        if sees_update(stage) and stage.distortion().unknown and not has_stand_in(stage)
    ]
