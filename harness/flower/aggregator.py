"""Any Flower strategy as an aggregator, an object of the user's included."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, ClassVar, cast

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies

from meta import Params

from ..aggregation.aggregator import Aggregator, Reply, ServerState
from ..algorithms.algorithm import imposed
from ..channel.messages import cast_like
from ..core.errors import InputError, RunError
from ..core.memory import check_memory
from ..core.registry import SettingError
from ..training.local import LocalTraining
from .inspection import fewest_nodes, layers_of, strategy_caveats
from .internals import SERVER_NODE, server_identity
from .records import final_weights, only_arrays, to_record, to_tensors
from .strategy_state import restore_strategy, save_strategy

_FIRST_NODE = SERVER_NODE + 1
_CLIENT_SIDE_CLIPPING = (
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
)


@dataclass(eq=False)
class Memory:
    """A live strategy, and this round's message to each client with the weights in it."""

    strategy: flower.Strategy
    sent: dict[int, tuple[Message, Params]] = field(default_factory=dict)


Total = tuple[Memory, list[Message]]


class FlowerAggregator(Aggregator):
    """Shows a Flower strategy the round's clients as nodes, and their replies as plain weights.

    It holds every reply of a round, in float64.
    """

    copies: ClassVar[int] = 3
    """Of those replies, at the peak: a robust strategy stacks them, and sorts a copy of that."""

    @abstractmethod
    def build(self, clients_per_round: int) -> flower.Strategy: ...

    def numbers_held(self, weights: int, replies: int) -> int:
        return self.copies * weights * replies

    def initial_memory(self, server: ServerState, clients_per_round: int) -> Memory:
        if server.extras:
            raise SettingError(
                "aggregator", "a Flower strategy cannot take the algorithm's extras."
            )
        values = sum(weight.numel() for weight in server.weights.values())
        check_memory(
            8 * self.numbers_held(values, clients_per_round),
            f"This strategy holds every reply of a round, and {clients_per_round:,} of them",
            "Lower clients_per_round, or use fedavg, which holds one running sum.",
        )
        return Memory(self.build(clients_per_round))

    def weights_to_send(self, server: ServerState, clients: Sequence[int]) -> dict[int, Params]:
        memory, arrays = server.memory, to_record(server.weights)
        if len(clients) < fewest_nodes(memory.strategy):
            return {}  # It would wait for ever for the clients that dropped out.
        grid = SimpleNamespace(get_node_ids=lambda: [_FIRST_NODE + client for client in clients])
        with server_identity():
            messages = list(
                memory.strategy.configure_train(
                    server.round, arrays.copy(), ConfigRecord(), cast(Grid, grid)
                )
            )
        memory.sent = {}
        for message in messages:
            record = only_arrays(message.content)[1]
            weights = server.weights
            if record != arrays:
                weights = cast_like(to_tensors(record), weights)
            memory.sent[message.metadata.dst_node_id - _FIRST_NODE] = message, weights
        return {client: weights for client, (_, weights) in memory.sent.items()}

    def start(self, server: ServerState) -> Total:
        return server.memory, []

    def add(self, total: Total, reply: Reply) -> Total:
        memory, replies = total
        message, start = memory.sent[reply.client]
        # No training loss: it would leak, and no epsilon would cover it.
        metrics = MetricRecord({"num-examples": reply.examples, "num-clients": 1})
        content = RecordDict({"arrays": final_weights(start, reply.update), "metrics": metrics})
        with server_identity():
            replies.append(Message(content, reply_to=message))
        return total

    def finish(self, total: Total, server: ServerState) -> ServerState:
        memory, replies = total
        try:
            arrays, _ = memory.strategy.aggregate_train(server.round, replies)
        except (AggregationError, InconsistentMessageReplies) as error:
            raise RunError(f"The strategy failed in round {server.round}: {error}") from error
        if arrays is None:
            raise RunError(f"The strategy gave no weights in round {server.round}.")
        return replace(server, weights=to_tensors(arrays))

    def save_memory(self, memory: Memory) -> tuple[Params, list[str]]:
        return save_strategy(memory.strategy)

    def load_memory(self, initial: Memory, tensors: Params) -> Memory:
        restore_strategy(initial.strategy, tensors)
        return initial


class Given(FlowerAggregator):
    """A strategy object of the user's. A run works on a copy."""

    strategy: flower.Strategy

    def build(self, clients_per_round: int) -> flower.Strategy:
        for layer in layers_of(self.strategy):
            if isinstance(layer, _CLIENT_SIDE_CLIPPING):
                raise SettingError(
                    "strategy",
                    f"{type(layer).__name__} needs a mod that these clients lack, so nothing would "
                    "be clipped. Use Flower's server-side wrapper, or the clip and noise defences.",
                )
            for key in ("min_train_nodes", "min_available_nodes"):
                if getattr(layer, key, 0) > clients_per_round:
                    raise SettingError(
                        "strategy",
                        f"its {key} is {getattr(layer, key)}, so it would wait for ever in rounds "
                        f"of {clients_per_round} clients.",
                    )
        return copy.deepcopy(self.strategy)

    def caveats(self, replies: int) -> list[str]:
        return strategy_caveats(self.strategy, replies)

    def client_training(self, training: LocalTraining) -> LocalTraining:
        for layer in layers_of(self.strategy):
            if isinstance(layer, flower.FedProx):
                return imposed(training, proximal_mu=layer.proximal_mu)
        return training


def from_object(value: Any) -> Given | None:
    if isinstance(value, LegacyStrategy):
        raise InputError(
            f"{type(value).__name__} is of Flower's legacy API. Take one from "
            "flwr.serverapp.strategy, or wrap this one in ChannelStrategy in an app of your own."
        )
    return Given(strategy=value) if isinstance(value, flower.Strategy) else None
