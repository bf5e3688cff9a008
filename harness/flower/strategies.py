"""Flower's strategies as aggregators: its own by name, and any object of the user's."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Annotated, Any, ClassVar, cast

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies
from flwr.serverapp.strategy.multikrum import compute_distances
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from meta import Params

from ..aggregation.aggregator import AGGREGATORS, Aggregator, Reply, ServerState
from ..algorithms.algorithm import imposed
from ..channel.messages import cast_like
from ..core.errors import InputError, RunError
from ..core.memory import check_memory
from ..core.registry import SettingError
from ..training.local import LocalTraining
from .internals import SERVER_NODE, server_identity
from .records import final_weights, only_arrays, to_record, to_tensors
from .strategy_state import restore_strategy, save_strategy

Fraction = Annotated[float, Field(ge=0, lt=1)]

_FIRST_NODE = SERVER_NODE + 1
_CLIENT_SIDE_CLIPPING = (
    flower.DifferentialPrivacyClientSideFixedClipping,
    flower.DifferentialPrivacyClientSideAdaptiveClipping,
)


@dataclass(eq=False)
class _Memory:
    """A live strategy, and this round's message to each client with the weights in it."""

    strategy: flower.Strategy
    sent: dict[int, tuple[Message, Params]] = field(default_factory=dict)


_Total = tuple[_Memory, list[Message]]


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

    def initial_memory(self, server: ServerState, clients_per_round: int) -> _Memory:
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
        return _Memory(self.build(clients_per_round))

    def weights_to_send(self, server: ServerState, clients: Sequence[int]) -> dict[int, Params]:
        memory, arrays = server.memory, to_record(server.weights)
        if len(clients) < _fewest_nodes(memory.strategy):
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

    def start(self, server: ServerState) -> _Total:
        return server.memory, []

    def add(self, total: _Total, reply: Reply) -> _Total:
        memory, replies = total
        message, start = memory.sent[reply.client]
        # No training loss: it would leak, and no epsilon would cover it.
        metrics = MetricRecord({"num-examples": reply.examples, "num-clients": 1})
        content = RecordDict({"arrays": final_weights(start, reply.update), "metrics": metrics})
        with server_identity():
            replies.append(Message(content, reply_to=message))
        return total

    def finish(self, total: _Total, server: ServerState) -> ServerState:
        memory, replies = total
        try:
            arrays, _ = memory.strategy.aggregate_train(server.round, replies)
        except (AggregationError, InconsistentMessageReplies) as error:
            raise RunError(f"The strategy failed in round {server.round}: {error}") from error
        if arrays is None:
            raise RunError(f"The strategy gave no weights in round {server.round}.")
        return replace(server, weights=to_tensors(arrays))

    def save_memory(self, memory: _Memory) -> tuple[Params, list[str]]:
        return save_strategy(memory.strategy)

    def load_memory(self, initial: _Memory, tensors: Params) -> _Memory:
        restore_strategy(initial.strategy, tensors)
        return initial


class _Stock(FlowerAggregator):
    """Its settings are the keywords of one of Flower's classes."""

    stock: ClassVar[type[flower.FedAvg]]

    def build(self, clients_per_round: int) -> flower.Strategy:
        # The server samples; a strategy is shown the chosen clients, and takes them all.
        keywords = self.keywords(clients_per_round)
        return self.stock(min_train_nodes=1, min_available_nodes=1, **keywords)

    def keywords(self, replies: int) -> dict[str, Any]:
        return dict(self)

    def caveats(self, replies: int) -> list[str]:
        return strategy_caveats(_Stock.build(self, replies), replies)


@AGGREGATORS.register("fedavgm")
class FedAvgM(_Stock):
    """FedAvg with momentum on the server."""

    stock = flower.FedAvgM
    takes_only_the_mean = True
    copies = 1
    server_learning_rate: PositiveFloat = 1.0
    server_momentum: Fraction = 0.9


@AGGREGATORS.register("fedadagrad")
class FedAdagrad(_Stock):
    """Adagrad on the server, at the rate `eta`, with `tau` added to its denominator."""

    stock = flower.FedAdagrad
    takes_only_the_mean = True
    copies = 1
    eta: PositiveFloat = 0.01
    tau: PositiveFloat = 1e-3


class _WithMoments(FedAdagrad):
    beta_1: Fraction = 0.9
    beta_2: Fraction = 0.99


@AGGREGATORS.register("fedadam")
class FedAdam(_WithMoments):
    """Adam on the server, with Flower's bias correction, which the paper does not have."""

    stock = flower.FedAdam  # type: ignore[assignment]


@AGGREGATORS.register("fedyogi")
class FedYogi(_WithMoments):
    """Yogi on the server."""

    stock = flower.FedYogi  # type: ignore[assignment]


@AGGREGATORS.register("fedmedian")
class FedMedian(_Stock):
    """The median of each weight."""

    stock = flower.FedMedian


@AGGREGATORS.register("fedtrimmedavg")
class FedTrimmedAvg(_Stock):
    """The mean of each weight, without the share `beta` at either end."""

    stock = flower.FedTrimmedAvg
    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2


@AGGREGATORS.register("krum")
class Krum(_Stock):
    """The one client whose weights lie nearest to its neighbours'."""

    stock = flower.Krum
    num_malicious_nodes: NonNegativeInt = 0

    def build(self, clients_per_round: int) -> flower.Strategy:
        if clients_per_round < (least := self.fewest_replies()):
            raise SettingError(
                "strategy", f"this {self.stock.__name__} needs at least {least} clients a round."
            )
        return super().build(clients_per_round)

    def fewest_replies(self) -> int:
        return 2 * self.num_malicious_nodes + 3

    def numbers_held(self, weights: int, replies: int) -> int:
        """With the distances between all pairs."""
        return super().numbers_held(weights, replies) + 4 * replies**2


@AGGREGATORS.register("multikrum")
class MultiKrum(Krum):
    """The plain mean of the clients that Krum ranks best: by default, all but the malicious number.

    Blanchard et al., "Machine Learning with Adversaries", 2017.
    """

    stock = flower.MultiKrum  # type: ignore[assignment]
    num_nodes_to_select: PositiveInt | None = None

    def fewest_replies(self) -> int:
        selected = self.num_nodes_to_select or 1
        return max(super().fewest_replies(), selected + self.num_malicious_nodes)

    def keywords(self, replies: int) -> dict[str, Any]:
        selected = self.num_nodes_to_select or max(replies - self.num_malicious_nodes, 1)
        # Not by examples, since a malicious client could state any number.
        return dict(self) | {"num_nodes_to_select": selected, "weighted_by_key": "num-clients"}

    def finish(self, total: _Total, server: ServerState) -> ServerState:
        _, replies = total
        return super().finish((_Memory(_Stock.build(self, len(replies))), replies), server)


@AGGREGATORS.register("bulyan")
class Bulyan(Krum):
    """Among clients that Krum picks one by one, the mean of the values nearest each median.

    El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning", 2018.
    """

    stock = flower.Bulyan  # type: ignore[assignment]
    copies = 5

    def fewest_replies(self) -> int:
        return 4 * self.num_malicious_nodes + 3

    def keywords(self, replies: int) -> dict[str, Any]:
        return dict(self) | {"selection_rule": _repeated_krum}

    def finish(self, total: _Total, server: ServerState) -> ServerState:
        return server if len(total[1]) < self.fewest_replies() else super().finish(total, server)


def _repeated_krum(contents: list[RecordDict], malicious: int, count: int) -> list[RecordDict]:
    """The paper scores the rest anew after each pick, where Flower's default scores them once."""
    distances = compute_distances([only_arrays(content)[1] for content in contents])
    distances = np.triu(distances, 1) + np.triu(distances, 1).T  # So that ties are exact.
    rest, picked = list(range(len(contents))), []
    for _ in range(count):
        neighbours = max(len(rest) - malicious - 2, 1)
        scores = np.sort(distances[np.ix_(rest, rest)])[:, 1 : neighbours + 1].sum(1)
        picked.append(contents[rest.pop(scores.argmin())])
    return picked


class Given(FlowerAggregator):
    """A strategy object of the user's. A run works on a copy."""

    strategy: flower.Strategy

    def build(self, clients_per_round: int) -> flower.Strategy:
        for layer in _layers(self.strategy):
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
        for layer in _layers(self.strategy):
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


def strategy_caveats(strategy: flower.Strategy, replies: int) -> list[str]:
    """Where one of Flower's robust strategies is silently not robust, with so few replies."""
    caveats = []
    for layer in _layers(strategy) if replies else ():
        if isinstance(layer, flower.FedTrimmedAvg) and 0 < layer.beta * replies < 1:
            caveats.append(
                f"FedTrimmedAvg trims nothing: {layer.beta:g} of {replies} replies is less than "
                "one, so it takes their plain mean. Raise beta, or the clients in a round."
            )
        if isinstance(layer, flower.MultiKrum) and replies < 2 * layer.num_malicious_nodes + 3:
            caveats.append(
                f"Krum had {replies} replies, too few to withstand "
                f"{layer.num_malicious_nodes} malicious clients."
            )
        elif isinstance(layer, flower.MultiKrum) and (
            0 < layer.num_malicious_nodes > replies - layer.num_nodes_to_select
        ):
            caveats.append(
                f"MultiKrum takes {layer.num_nodes_to_select} of {replies} replies, so it cannot "
                f"leave out {layer.num_malicious_nodes} malicious clients."
            )
        if isinstance(layer, flower.Bulyan) and replies < 4 * layer.num_malicious_nodes + 3:
            caveats.append(
                f"Bulyan had {replies} replies, too few to withstand {layer.num_malicious_nodes} "
                "malicious clients, and left the weights as they were."
            )
    return caveats


def _layers(strategy: flower.Strategy) -> list[flower.Strategy]:
    """The strategy and those that it wraps."""
    layers = [strategy]
    for layer in layers:
        layers += [inner for inner in vars(layer).values() if isinstance(inner, flower.Strategy)]
    return layers


def _fewest_nodes(strategy: flower.Strategy) -> int:
    keys = "min_train_nodes", "min_available_nodes"
    return max(getattr(layer, key, 1) for layer in _layers(strategy) for key in keys)
