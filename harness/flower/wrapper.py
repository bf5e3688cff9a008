"""The server's end of a channel, in a Flower app of the user's own."""

import logging
import math
from collections.abc import Callable, Collection, Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from meta import Params

from ..channel.channel import Channel
from ..channel.messages import Broadcast, MeanStatistics, cast_like, decode
from ..channel.payload import PayloadError
from ..core.errors import InputError
from ..observation.received import Received
from .internals import as_failure
from .mod import SENDER, defences_text, read_broadcast, set_server_round
from .records import final_weights, only_arrays, record_bytes, to_record, to_tensors
from .strategies import strategy_caveats

_log = logging.getLogger("flwr")


class ChannelStrategy(Strategy):
    """Wraps a Flower strategy, so that it sees plain weights while compressed updates travel.

    Replies reach it in the order of their `partition-id`, in float64. One that is damaged, not
    finite or made from other weights reaches it as a failure, with the reason. If the channel has
    refused every reply so far, the two sides are not set up alike, and an `InputError` says how.

    BatchNorm statistics go around the strategy, as a mean weighted by `num-examples`, since a
    server optimizer could drive a variance below zero. Those that did not change do not travel.

    Args:
        strategy: Any strategy of Flower's Message API.
        channel: The one that the clients' `channel_mod` has.
        capture: Called with each message that is accepted.
        buffers: The names of the tensors that are not trained. By default BatchNorm's statistics
            and all integer tensors. One that holds an infinity always counts among them.

    Attributes:
        bytes_up: The measured size of the last round's messages.
        rejected: Why each of the last round's failed replies was left out, by node id.
    """

    def __init__(
        self,
        strategy: Strategy,
        channel: Channel,
        *,
        capture: Callable[[Received], None] | None = None,
        buffers: Collection[str] | None = None,
    ) -> None:
        self.strategy = strategy
        self.bytes_up = 0
        self.rejected: dict[int, str] = {}
        self._channel = channel
        self._capture = capture
        self._buffers = buffers
        self._has_accepted = False

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._global, self._names = read_broadcast(arrays, self._buffers), list(arrays)
        weights = ArrayRecord({name: arrays[name] for name in self._global.weights})
        messages = list(self.strategy.configure_train(server_round, weights, config, grid))
        # The strategy may have altered the weights, and for each node in another way.
        broadcasts: dict[int, Broadcast] = {}
        for content in {id(message.content): message.content for message in messages}.values():
            set_server_round(content, server_round)
            key, record = only_arrays(content)
            whole = {n: a for n, a in arrays.items() if n in record or n not in weights}
            content[key] = record = ArrayRecord(whole | dict(record))
            is_unaltered = record == arrays
            broadcasts[id(content)] = (
                self._global if is_unaltered else read_broadcast(record, self._buffers)
            )
        self._sent = {m.metadata.dst_node_id: broadcasts[id(m.content)] for m in messages}
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        self.bytes_up, self.rejected = 0, {}
        accepted, failures, refusals = [], [], []
        for reply in replies:
            try:
                if reply.has_error():
                    failures.append(reply)
                else:
                    accepted.append((self._open(server_round, reply), reply))
            except InputError as error:
                failures.append(as_failure(reply, str(error)))
                refusals.append(error)
        self.rejected = {reply.metadata.src_node_id: str(reply.error.reason) for reply in failures}
        self._has_accepted |= bool(accepted)
        if refusals and not self._has_accepted:
            raise InputError(f"No reply of round {server_round} could be used. {refusals[0]}")

        accepted.sort(key=lambda pair: pair[0].client)
        statistics = MeanStatistics(self._global.statistics)
        caveats = strategy_caveats(self.strategy, len(accepted))
        for received, _ in accepted:
            statistics.add(_changed(received), received.examples)
            caveats += received.caveats
            if self._capture:
                self._capture(received)
        for caveat in dict.fromkeys(caveats):
            _log.warning(caveat)
        ordered = [reply for _, reply in accepted] + failures
        arrays, metrics = self.strategy.aggregate_train(server_round, ordered)
        if arrays is None:
            return None, metrics
        weights = self._global.weights
        state = weights | cast_like(to_tensors(arrays), weights) | statistics.result()
        return to_record({name: state[name] for name in self._names}), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()

    def _open(self, server_round: int, reply: Message) -> Received:
        """Check a reply, and replace its bytes by the weights that they stand for."""
        key, record = only_arrays(reply.content)
        files = record_bytes(record)
        self.bytes_up += sum(len(array.data) for array in record.values())
        sender = reply.content.pop(SENDER, None)
        if "update" not in files or not isinstance(sender, ConfigRecord):
            raise PayloadError("The reply holds no payload. Does the ClientApp have channel_mod?")
        broadcast = self._sent.get(reply.metadata.src_node_id, self._global)
        update, _, changed = decode(broadcast, self._channel, files)
        examples = _examples(reply)
        reply.content[key] = final_weights(broadcast.weights, update)
        expected, caveats = defences_text(self._channel), []
        if (applied := sender.get("defences", expected)) != expected:
            caveats.append(
                f"The client applied the defences {applied!s}, and the server has {expected}."
            )
        return Received(
            server_round,
            int(sender["partition-id"]),  # type: ignore[arg-type]
            examples,
            files["update"],
            broadcast.statistics | changed,
            broadcast,
            self._channel,
            tuple(caveats),
        )


def _changed(received: Received) -> Params:
    sent = received.broadcast.statistics
    return {name: t for name, t in received.statistics.items() if t is not sent[name]}


def _examples(reply: Message) -> float:
    for record in reply.content.values():
        if isinstance(record, MetricRecord) and "num-examples" in record:
            count = record["num-examples"]
            if isinstance(count, list) or not 0 < count < math.inf:
                raise PayloadError(f"The reply's num-examples is {count}.")
            return count
    return 1
