"""The server's end of a channel: what the wrappers for Flower's two APIs share."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, RecordDict
from torch import Tensor, nn

from meta import Params

from ..channel.channel import Channel
from ..channel.messages import decode
from ..channel.payload import PayloadError
from ..core.errors import InputError
from ..observation.received import Received
from .envelope import Extra, Sender, defences_text, opened
from .internals import LEGACY_STATUS
from .layout import Layout, Sent
from .mod import SET_UP_WRONGLY
from .records import final_weights, size_of, to_record, to_tensors

_log = logging.getLogger("flwr")


class ServerEnd:
    """Notes what each node was sent, and turns its reply back into plain arrays."""

    def __init__(
        self,
        strategy: Any,
        channel: Channel,
        *,
        capture: Callable[[Received], None] | None = None,
        buffers: Collection[str] | None = None,
        model: nn.Module | None = None,
        arrayrecord_key: str = "arrays",
    ) -> None:
        self.strategy = strategy
        self.bytes_up = self.bytes_down = 0
        self.rejected: dict[int, str] = {}
        self._channel = channel
        self._capture = capture
        self._layout = Layout(model, buffers, arrayrecord_key)
        self._sent: dict[int, tuple[Sent, RecordDict]] = {}
        self._has_accepted = False
        self._said: set[str] = set()
        own_keys = [getattr(layer, "weighted_by_key", "") for layer in self._layers()]
        self._count_keys = [*filter(None, own_keys), "num-examples", "num_examples"]

    def _note_sent(self, messages: Mapping[int, RecordDict]) -> None:
        """The strategy may have altered the weights, and for each node in another way."""
        read: dict[tuple[tuple[str, bytes], ...], Sent] = {}
        self._sent = {}
        for node, content in messages.items():
            record = content.array_records[self._layout.weights_key(content)]
            arrays = tuple((key, array.data) for key, array in record.items())
            if arrays not in read:
                read[arrays] = self._layout.read(record)
                self._warn(*read[arrays].assumptions)
            self._sent[node] = read[arrays], content
        self.bytes_down = sum(map(size_of, messages.values()))

    def _open_all(
        self, server_round: int, replies: Mapping[int, RecordDict], failures: Mapping[int, str]
    ) -> dict[int, Received]:
        """The replies that pass, by node, in the order of their clients. The rest are `rejected`.

        Each of those that pass is changed in place, to what its client would have sent.
        """
        self.bytes_up, self.rejected = sum(map(size_of, replies.values())), dict(failures)
        refusals = [reason for reason in failures.values() if SET_UP_WRONGLY in reason]
        accepted = {}
        for node, content in replies.items():
            try:
                accepted[node] = self._open(server_round, node, content)
            except InputError as error:
                self.rejected[node] = str(error)
                refusals.append(str(error))
        self._has_accepted |= bool(accepted)
        if refusals and not self._has_accepted:
            raise InputError(
                f"No reply of round {server_round} could be used. {refusals[0]} channel_mod and "
                "ChannelStrategy need the same channel, model= and buffers=."
            )
        accepted = dict(sorted(accepted.items(), key=lambda pair: pair[1].client))
        for received in accepted.values():
            self._warn(*received.caveats)
            if self._capture:
                self._capture(received)
        return accepted

    def _open(self, server_round: int, node: int, content: RecordDict) -> Received:
        if node not in self._sent:
            raise PayloadError(f"Node {node} was not asked to train in this round.")
        sent, message = self._sent[node]
        key = self._layout.weights_key(content)
        sender, files = opened(content.array_records[key])
        if bare := [name for name, rec in content.array_records.items() if rec and name != key]:
            raise PayloadError(
                f"{bare[0]!r} went around the channel. Put channel_mod first in mods."
            )
        if taken := [e.name for e in sender.extras if _is_taken(e, content, key, sent)]:
            raise PayloadError(f"The reply's extra {taken[0]!r} would replace another part of it.")
        like = {extra.name: _counterpart(extra, message) for extra in sender.extras}
        broadcast = replace(sent.broadcast, extras=like) if like else sent.broadcast
        update, extras, changed = decode(broadcast, self._channel, files)
        examples, statistics = self._examples(content), broadcast.statistics | changed
        caveats = *sent.assumptions, *self._caveats(sender, content, changed)

        arrays = dict(final_weights(broadcast.weights, update)) | dict(to_record(statistics))
        whole = ArrayRecord({at: arrays[name] for at, name in sent.names.items()})
        content[key] = self._shown(whole, sent)
        for extra in sender.extras:
            record = content.setdefault(extra.record, ArrayRecord())
            record.update(to_record({extra.key: _restored(extra, extras[extra.name])}))  # type: ignore[arg-type]
        return Received(
            server_round,
            sender.client,
            examples,
            files["update"],
            statistics,
            broadcast,
            self._channel,
            caveats,
        )

    def _shown(self, record: ArrayRecord, sent: Sent) -> ArrayRecord:
        """The part of the weights' record that the strategy sees."""
        return record

    def _caveats(self, sender: Sender, content: RecordDict, changed: Params) -> Iterator[str]:
        if sender.defences != (expected := defences_text(self._channel)):
            yield f"The client applied the defences {sender.defences}; the server has {expected}."
        if sender.error_feedback != self._channel.error_feedback:
            yield f"The client has error_feedback={sender.error_feedback}, unlike the server."
        records: dict[str, Iterable[str]] = {**content.config_records, **content.metric_records}
        records.pop(LEGACY_STATUS, None)
        bare = [key for record in records.values() for key in record if key not in self._count_keys]
        bare += changed
        if bare and sender.defences != "[]":
            more = f" and {len(bare) - 8} more" if len(bare) > 8 else ""
            yield (
                "These went around the client's defences, and may give its data away: "
                f"{', '.join(bare[:8])}{more}."
            )

    def _examples(self, content: RecordDict) -> float:
        records = content.metric_records.values()
        key, count = next(((k, r[k]) for k in self._count_keys for r in records if k in r), ("", 1))
        if isinstance(count, list) or not 0 < count < math.inf:
            raise PayloadError(f"The reply's {key} is {count}.")
        return count

    def _layers(self) -> Iterator[Any]:
        """The strategy and those that it wraps."""
        layer = self.strategy
        while layer is not None:
            yield layer
            layer = getattr(layer, "strategy", None)

    def _warn(self, *sentences: str) -> None:
        for sentence in sentences:
            if sentence not in self._said:
                self._said.add(sentence)
                _log.warning(sentence)


def _is_taken(extra: Extra, content: RecordDict, weights_key: str, sent: Sent) -> bool:
    if extra.record == weights_key:
        return extra.key in sent.names
    return extra.record in content


def _counterpart(extra: Extra, message: RecordDict) -> Tensor:
    """What the server sent under the same two keys, such as its control variate, or else zeros."""
    array = message.array_records.get(extra.record, ArrayRecord()).get(extra.key)
    if array is not None and tuple(array.shape) == extra.shape:
        return to_tensors(ArrayRecord({"": array}))[""].to(extra.carrier)
    return torch.zeros((), dtype=extra.carrier).expand(extra.shape)


def _restored(extra: Extra, value: Tensor) -> Tensor:
    dtype = getattr(torch, extra.dtype)
    if dtype.is_floating_point:
        return value.to(dtype)
    # Noise must not wrap a count around.
    limits = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return value.round().clamp(*limits).to(dtype)
