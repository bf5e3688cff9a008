"""`ChannelStrategy`, and its form for Flower's Message API."""

import functools
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from meta import Params

from ..channel.messages import MeanStatistics, cast_like
from ..observation.received import Received
from .inspection import strategy_caveats
from .internals import as_failure
from .layout import Sent
from .legacy import LegacyChannelStrategy
from .mod import set_server_round
from .records import to_record, to_tensors
from .server_end import ServerEnd


class ChannelStrategy(ServerEnd, Strategy):
    """Wraps a Flower strategy, so that it sees plain weights while compressed updates travel.

    Replies reach it in the order of their `partition-id`, in float64. One that is damaged, not
    finite or made from other weights reaches it as a failure, with the reason. If the channel has
    refused every reply so far, the two sides are not set up alike, and an `InputError` says how.

    In the Message API, BatchNorm statistics go around the strategy, as a mean weighted by
    `num-examples`, since a server optimizer could drive a variance below zero.

    Args:
        strategy: Any of the Message API, or a legacy one. The wrapper is of the same kind.
        channel: The one that the clients' `channel_mod` has. So are the last three.
        capture: Called with each message that is accepted.
        buffers: Names of tensors that are not trained. With neither this nor `model`, those are
            BatchNorm's statistics, all integer tensors, and any that holds an infinity.
        model: One of the structure that the clients train. It names a list of arrays, and tells
            which tensors are trained, frozen, buffers or tied. Its values are not read.
        arrayrecord_key: Which of several records holds the weights.

    Attributes:
        bytes_up: The measured size of the last round's replies, with all their records.
        bytes_down: That of the messages that they answered.
        rejected: Why each of the last round's failed replies was left out, by node id.
    """

    strategy: Strategy

    @functools.wraps(ServerEnd.__init__, assigned=())  # type: ignore[misc]
    def __new__(cls, strategy: Any = None, *arguments: Any, **named: Any) -> Any:
        if isinstance(strategy, LegacyStrategy):
            return LegacyChannelStrategy(strategy, *arguments, **named)
        return super().__new__(cls)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._global = self._layout.read(arrays)
        shown = self._shown(arrays, self._global)
        hidden = arrays.keys() - shown.keys()
        messages = list(self.strategy.configure_train(server_round, shown, config, grid))
        for content in {id(message.content): message.content for message in messages}.values():
            set_server_round(content, server_round)
            key = self._layout.weights_key(content)
            record, names = content.array_records[key], self._global.names
            # A tied weight follows the one that the strategy saw.
            own = {names[at]: array for at, array in record.items() if at in names}
            whole = {
                at: own.get(names.get(at, ""), array)
                for at, array in arrays.items()
                if at in record or at in hidden
            }
            content[key] = ArrayRecord(whole | dict(record))
        self._note_sent({message.metadata.dst_node_id: message.content for message in messages})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        contents = {node: r.content for node, r in by_node.items() if not r.has_error()}
        reasons = {node: str(r.error.reason) for node, r in by_node.items() if r.has_error()}
        accepted = self._open_all(server_round, contents, reasons)
        self._warn(*strategy_caveats(self.strategy, len(accepted)))
        statistics = MeanStatistics(self._global.broadcast.statistics)
        for received in accepted.values():
            statistics.add(self._changed(received), received.examples)
        failures = [
            by_node[node] if node in reasons else as_failure(by_node[node], reason)
            for node, reason in self.rejected.items()
        ]
        ordered = [by_node[node] for node in accepted] + failures
        arrays, metrics = self.strategy.aggregate_train(server_round, ordered)
        if arrays is None:
            return None, metrics
        names, weights, result = (
            self._global.names,
            self._global.broadcast.weights,
            to_tensors(arrays),
        )
        trained = {names[key]: result[key] for key in self._global.trained_keys if key in result}
        state = weights | cast_like(trained, weights) | statistics.result()
        extras = {key: tensor for key, tensor in result.items() if key not in names}
        return to_record({key: state[name] for key, name in names.items()} | extras), metrics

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

    def _changed(self, received: Received) -> Params:
        sent, known = received.broadcast.statistics, self._global.broadcast.statistics
        changed = {n: t for n, t in received.statistics.items() if t is not sent[n] and n in known}
        if changed and any(hasattr(layer, "noise_multiplier") for layer in self._layers()):
            self._warn(
                f"Statistics such as {min(changed)!r} go around the strategy, so its noise and its "
                "epsilon do not cover them. Use GroupNorm, or leave them out of the arrays."
            )
        return changed

    def _shown(self, record: ArrayRecord, sent: Sent) -> ArrayRecord:
        """Each trained weight once, and any extras."""
        hidden = sent.names.keys() - set(sent.trained_keys)
        return ArrayRecord({key: array for key, array in record.items() if key not in hidden})
