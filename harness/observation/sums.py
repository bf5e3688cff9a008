"""What is left of several clients' messages when the server sees only their sum."""

from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from meta import Params
from meta.internals import NormBase

from ..channel.channel import Channel
from ..channel.defences import DEFENCES
from ..channel.messages import joined
from ..channel.payload import fingerprint
from ..core.errors import InputError
from ..models.copying import copy_model
from ..models.state import tracking_norms, trainable_parameters
from .message import LACKS_STATE, ObservedMessage

COMPRESSED = "Each client compressed its update, and the sum hides what that lost."
_ONE_NUMBER = "A replay of the sum runs each client's algorithm under the first client's number."

Observed = TypeVar("Observed", bound=ObservedMessage)


class RunningSum(Generic[Observed]):
    """The mean of messages, weighted by their examples. It holds one of them and one total."""

    def __init__(self, first: Observed, examples: int) -> None:
        self._first, self._shared = first, _shared(first)
        self._like = joined(first.update, first.extras)
        check_summable(first.channel, self._like)
        self._total = {n: torch.zeros(t.shape, dtype=torch.float64) for n, t in self._like.items()}
        self._counts: list[int] = []
        self._labels: list[Tensor] = []
        self._caveats: dict[str, None] = {}
        self.add(first, examples)

    def add(self, other: Observed, examples: int) -> None:
        for key, value in _shared(other).items():
            if value != self._shared[key]:
                raise InputError(f"Observations 0 and {len(self._counts)} differ in their {key}.")
        # Defences are not decoded here, since the server can decode only the sum.
        compression = Channel(compressor=other.channel.compressor)
        sent = compression.receive(other.payload, origin=self._shared["weights"], like=self._like)
        for name, total in self._total.items():
            total.add_(sent[name].cpu(), alpha=examples)
        self._counts.append(examples)
        self._labels += [] if other.labels is None else [other.labels]
        self._caveats |= dict.fromkeys(other.caveats)
        if other.algorithm_state:
            self._caveats[LACKS_STATE] = None

    def result(self) -> Observed:
        first, counts, caveats = self._first, self._counts, list(self._caveats)
        mean = {n: (t / sum(counts)).to(self._like[n].dtype) for n, t in self._total.items()}
        payload, _ = Channel().send(mean, origin=self._shared["weights"], seed=0)
        if not first.channel.compressor.lossless:
            caveats.append(COMPRESSED)
        if first.algorithm is not None:
            caveats.append(_ONE_NUMBER)
        model = copy_model(first.model)
        for norm in () if first.statistics is None else tracking_norms(model).values():
            norm.reset_running_stats()
        return replace(
            first,
            model=model,
            payload=payload,
            inputs=first.inputs.with_count(sum(counts)),
            channel=Channel(defences=first.channel.defences),
            labels=torch.cat(self._labels) if len(self._labels) == len(counts) else None,
            statistics=None,
            algorithm_state={},
            caveats=tuple(caveats),
            clients=tuple(counts),
        )


def check_summable(channel: Channel, like: Params) -> None:
    """Refuse a defence whose decoding of a mean is not the mean of its decodings."""
    generator = torch.Generator().manual_seed(0)
    for defence in (d for d in channel.defences if d.overrides("decode_update")):
        one, other = (
            {
                name: torch.randn(t.shape, generator=generator).to(t.dtype)
                for name, t in like.items()
            }
            for _ in range(2)
        )
        of_mean = defence.decode_update(_midpoint(one, other))
        expected = _midpoint(defence.decode_update(one), defence.decode_update(other))
        if not all((of_mean[n] - t).norm() <= 0.01 * t.norm() for n, t in expected.items()):
            raise InputError(
                f"The server decodes the defence {DEFENCES.name_of(defence)!r} in a way that is "
                "not linear, so it needs each client's message, and they cannot be summed."
            )


def _midpoint(one: Params, other: Params) -> Params:
    return {name: (tensor + other[name]) / 2 for name, tensor in one.items()}


def _shared(observation: ObservedMessage) -> dict[str, Any]:
    return {
        "weights": fingerprint(trainable_parameters(observation.model)),
        "train or eval mode": [module.training for module in observation.model.modules()],
        "frozen weights or eval-mode statistics": fingerprint(_fixed(observation.model)),
        "inputs": observation.inputs.with_count(1),
        "training": observation.training,
        "client algorithm": observation.algorithm,
        "broadcast extras": fingerprint(observation.broadcast_extras),
        "local weights": observation.local_weights,
        "channel": observation.channel,
        "loss": observation.loss_fn,
        "marks as probe or crafted": (observation.probe, observation.crafted),
    }


def _fixed(model: nn.Module) -> Params:
    """What shapes the update without being part of it. The sum is replayed with one model."""
    fixed: Params = {name: t for name, t in model.named_parameters() if not t.requires_grad}
    for prefix, module in model.named_modules():
        if isinstance(module, NormBase) and not module.training:
            fixed |= {n: t for n, t in module.named_buffers(prefix) if t.is_floating_point()}
    return fixed
