"""What travels between the server and a client, whatever carries it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from meta import Params

from ..core.storage import under_prefix, with_prefix
from ..models.state import same_values
from .channel import Channel
from .compressors.dense import Dense
from .payload import PayloadError, fingerprint, from_bytes, to_bytes

_EXTRAS = "extras"
Files = dict[str, bytes]
"""A client's message: its `update`, and its `statistics` if any changed."""


@dataclass(frozen=True, eq=False)
class Broadcast:
    """What the server sends at the start of a round.

    Attributes:
        weights: The trained weights that clients share.
        extras: Whatever else the algorithm sends, such as a control variate.
        statistics: Running statistics. They go around the channel, and are only averaged.
    """

    weights: Params
    extras: Params = field(default_factory=dict)
    statistics: Params = field(default_factory=dict)

    @cached_property
    def origin(self) -> str:
        return fingerprint(self.weights)

    @cached_property
    def dense_size(self) -> int:
        """The bytes of any uncompressed update to these weights."""
        return len(to_bytes(self.weights, origin=self.origin))


def joined(update: Params, extras: Params) -> Params:
    """Extras go through the channel with the update, so one clip and one epsilon cover both."""
    return update | with_prefix(_EXTRAS, extras)


def parted(tensors: Params, names: Iterable[str]) -> tuple[Params, Params]:
    """The update to the weights `names`, and the extras, that were `joined`."""
    return {name: tensors[name] for name in names}, under_prefix(_EXTRAS, tensors)


def encode(
    broadcast: Broadcast,
    channel: Channel,
    sent: Params,
    statistics: Params,
    *,
    seed: int,
    residual: Params | None,
) -> tuple[Files, Params | None]:
    """A client's message for its `joined` update and its statistics, and its next residual."""
    payload, residual = channel.send(sent, origin=broadcast.origin, seed=seed, residual=residual)
    changed = {
        name: statistics[name].to(start)
        for name, start in broadcast.statistics.items()
        if name in statistics and not same_values(start, statistics[name].cpu())
    }
    return {"update": payload} | ({"statistics": to_bytes(changed)} if changed else {}), residual


def decode(broadcast: Broadcast, channel: Channel, files: Files) -> tuple[Params, Params, Params]:
    """The update, the extras and the changed statistics of a message that passes every check."""
    like = joined(broadcast.weights, broadcast.extras)
    sent = channel.receive(files["update"], origin=broadcast.origin, like=like)
    statistics = from_bytes(files["statistics"])[0] if "statistics" in files else {}
    if unknown := statistics.keys() - broadcast.statistics.keys():
        raise PayloadError(f"The message has an unknown statistic, {min(unknown)!r}.")
    if statistics:
        like = {name: broadcast.statistics[name] for name in statistics}
        statistics = Dense().decompress(statistics, like=like)
    return *parted(sent, broadcast.weights), statistics


class MeanStatistics:
    """The running mean of clients' statistics, weighted by their examples."""

    def __init__(self, start: Params) -> None:
        self._start = start
        self._examples = 0.0
        self._sums: Params = {}
        self._senders: dict[str, float] = {}

    def add(self, changed: Params, examples: float) -> None:
        self._examples += examples
        for name, value in changed.items():
            self._sums[name] = self._sums.get(name, 0) + examples * value.double()
            self._senders[name] = self._senders.get(name, 0.0) + examples

    def result(self) -> Params:
        """One that no client changed stays exactly as it was."""
        means = {}
        for name, total in self._sums.items():
            if silent := self._examples - self._senders[name]:
                total = total + silent * self._start[name].double()
            means[name] = total / self._examples
        return self._start | cast_like(means, self._start)


def cast_like(tensors: Params, like: Params) -> Params:
    """Back from float64, in which servers compute. Counters are rounded."""
    return {
        name: (t if like[name].is_floating_point() else t.double().round()).to(like[name].dtype)
        for name, t in tensors.items()
    }


def for_the_wire(tensors: Params) -> Params:
    """Copies on the CPU. NumPy, and so Flower, has no bfloat16, and float32 holds its values."""
    return {
        name: t.detach().to("cpu", torch.float32 if t.dtype == torch.bfloat16 else None, copy=True)
        for name, t in tensors.items()
    }
