"""What is left of several clients' messages when the server sees only their sum."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from meta import Params

from ..channel.channel import Channel
from ..channel.payload import fingerprint
from ..core.errors import InputError
from ..models.copying import copy_model
from ..models.state import tracking_norms, trainable_parameters
from .message import ObservedMessage


def summed(observations: Sequence[ObservedMessage]) -> dict[str, Any]:
    """The fields in which the sum differs from the first of `observations`."""
    if not observations:
        raise InputError("A sum needs at least one observation.")
    first, counts = observations[0], []
    for position, other in enumerate(observations):
        if other.inputs.known_count is None or other.clients is not None:
            raise InputError(
                f"Observation {position} is not that of one client with a known number of examples."
            )
        if other.algorithm or any(d.overrides("decode_update") for d in other.channel.defences):
            raise InputError(
                f"Observation {position} has a client algorithm of its own, or a defence that the "
                "server decodes, and such messages cannot be summed."
            )
        counts.append(other.inputs.known_count)
    shared = _shared(first)
    for position, other in enumerate(observations):
        for key, value in _shared(other).items():
            if value != shared[key]:
                raise InputError(f"Observations 0 and {position} differ in their {key}.")

    shares = [count / sum(counts) for count in counts]
    mean = {
        name: sum(share * one.update[name] for share, one in zip(shares, observations, strict=True))
        for name in first.update
    }
    payload, _ = Channel().send(mean, origin=shared["weights"], seed=0)  # type: ignore[arg-type]
    caveats = dict.fromkeys(caveat for one in observations for caveat in one.caveats)
    if not first.channel.compressor.lossless:
        caveats["Each client compressed its update, and the sum hides what that lost."] = None
    labels = [one.labels for one in observations if one.labels is not None]
    model = copy_model(first.model)
    for norm in tracking_norms(model).values():
        norm.reset_running_stats()
    return {
        "model": model,
        "payload": payload,
        "inputs": shared["inputs"].with_count(sum(counts)),
        "channel": Channel(defences=first.channel.defences),
        "labels": torch.cat(labels) if len(labels) == len(observations) else None,
        "statistics": None,
        "caveats": tuple(caveats),
        "clients": tuple(counts),
        "probe": any(one.probe for one in observations),
        "crafted": any(one.crafted for one in observations),
    }


def _shared(observation: ObservedMessage) -> dict[str, Any]:
    return {
        "weights": fingerprint(trainable_parameters(observation.model)),
        "train or eval mode": [module.training for module in observation.model.modules()],
        "frozen weights or eval-mode statistics": fingerprint(_fixed(observation.model)),
        "inputs": observation.inputs.with_count(1),
        "training": observation.training,
        "local weights": observation.local_weights,
        "channel": observation.channel,
        "loss": observation.loss_fn,
    }


def _fixed(model: nn.Module) -> Params:
    """What shapes the update without being part of it. The sum is replayed with one model."""
    fixed: Params = {name: t for name, t in model.named_parameters() if not t.requires_grad}
    for prefix, module in model.named_modules():
        if isinstance(module, _NormBase) and not module.training:
            fixed |= {n: t for n, t in module.named_buffers(prefix) if t.is_floating_point()}
    return fixed
