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

    It is the server's end of `channel_mod`. Start it as you would your own strategy, and put it
    outside any of Flower's DP wrappers, so that those see plain weights.

    Replies reach your strategy in the order of their `partition-id`, in float64. One that is
    damaged, not finite or made from other weights reaches it as a failure, with the reason. If the
    channel has refused every reply so far, as when the mod is missing or the compressors differ, an
    `InputError` says how the two ends differ.

    **Extras.** A reply may hold other arrays, such as a control variate, in further records or
    after the model's in a list. They pass through the channel with the update, so one clip covers
    both, and reach your strategy under their own keys.

    **What bypasses the channel.** These are sent without compression or defences:

    - Tensors that are not trained, such as BatchNorm's statistics, if the client changed them. In
      the Message API they also bypass your strategy and are averaged by `num-examples`, since a
      server optimizer could drive a variance below zero. So a DP wrapper adds no noise to them. A
      legacy strategy gets them with the rest.
    - Metrics, configs and the number of examples.
    - Arrays in a reply to anything but training.

    Where the channel has defences, Flower's log names what bypassed them, except for the number of
    examples. No epsilon is reported for an app of your own, but `check_epsilon` can test the one
    that you claim for a DP strategy.

    Args:
        strategy: Any strategy of the Message API, or a legacy one. The wrapper is of the same kind.
        channel: The same as the clients' `channel_mod` has. So must the last three arguments be.
        capture: Called with each accepted message, as a `Received`. That has the message's `round`
            and `client`, and its `observation(model, inputs, training)` makes the `Observation` for
            an attack.
        buffers: The names of tensors that are not trained. With neither this nor `model`, those are
            integer tensors and any named as BatchNorm's statistics. Without `model`, so is any
            tensor that holds an infinity.
        model: A model of the structure that the clients train. It tells which tensors are trained,
            frozen, buffers or tied, and its values are not read. A tied weight travels once. The
            legacy API sends arrays without names, so give it there: the list may follow the model's
            `state_dict()`, its `parameters()`, or those that are not frozen.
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
        """The wrapped strategy's messages. It notes which weights each node is sent."""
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
        """Check, decompress and capture the replies, and have the wrapped strategy combine them."""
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
        """The wrapped strategy's messages, unchanged."""
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The wrapped strategy's result, unchanged."""
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        """Log the wrapped strategy's settings."""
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
