"""Flower's own strategies, by name."""

from typing import Annotated, Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.multikrum import compute_distances
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ..aggregation.aggregator import AGGREGATORS, ServerState
from ..core.registry import SettingError
from .aggregator import FlowerAggregator, Memory, Total
from .inspection import strategy_caveats
from .records import only_arrays

Fraction = Annotated[float, Field(ge=0, lt=1)]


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
    """FedAvg with momentum on the server.

    Args:
        server_learning_rate: Multiplies the server's step.
        server_momentum: The share of the last step that carries over to the next.
    """

    stock = flower.FedAvgM
    takes_only_the_mean = True
    copies = 1
    server_learning_rate: PositiveFloat = 1.0
    server_momentum: Fraction = 0.9


@AGGREGATORS.register("fedadagrad")
class FedAdagrad(_Stock):
    """Adagrad on the server, at the rate `eta`, with `tau` added to its denominator.

    The server treats the mean update as a gradient. The sum of its squares starts at 0, where the
    paper starts at `tau` squared or more.

    Reddi et al., "Adaptive Federated Optimization", 2021.
    """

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
    """Adam on the server, with Flower's bias correction, which the paper does not have.

    The server treats the mean update as a gradient. In round `t`, Flower multiplies `eta` by
    `sqrt(1 - beta_2 ** (t + 1)) / (1 - beta_1 ** (t + 1))`. The second moment starts at 0, where
    the paper starts at `tau` squared or more.

    Reddi et al., "Adaptive Federated Optimization", 2021.

    Args:
        eta: The server's learning rate.
        tau: Added to the denominator, like Adam's epsilon.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
    """

    stock = flower.FedAdam  # type: ignore[assignment]


@AGGREGATORS.register("fedyogi")
class FedYogi(_WithMoments):
    """Yogi on the server.

    It is like Adam, but changes the second moment more slowly. That moment starts at 0, where the
    paper starts at `tau` squared or more.

    Reddi et al., "Adaptive Federated Optimization", 2021.

    Args:
        eta: The server's learning rate.
        tau: Added to the denominator, like Adam's epsilon.
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
    """

    stock = flower.FedYogi  # type: ignore[assignment]


@AGGREGATORS.register("fedmedian")
class FedMedian(_Stock):
    """The median of each weight."""

    stock = flower.FedMedian


@AGGREGATORS.register("fedtrimmedavg")
class FedTrimmedAvg(_Stock):
    """The mean of each weight, without the share `beta` at either end.

    A round with fewer than `1 / beta` replies trims nothing, and warns of that.
    """

    stock = flower.FedTrimmedAvg
    beta: Annotated[float, Field(ge=0, lt=0.5)] = 0.2


@AGGREGATORS.register("krum")
class Krum(_Stock):
    """The one client whose weights lie nearest to its neighbours'.

    Blanchard et al., "Machine Learning with Adversaries", 2017.

    Args:
        num_malicious_nodes: How many hostile clients it must withstand. A round needs twice that
            many clients, and three more.
    """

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

    Args:
        num_malicious_nodes: How many hostile clients it must withstand. A round needs twice that
            many clients, and three more.
        num_nodes_to_select: How many clients are averaged. They count equally, since a hostile
            client could state any number of examples.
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

    def finish(self, total: Total, server: ServerState) -> ServerState:
        _, replies = total
        return super().finish((Memory(_Stock.build(self, len(replies))), replies), server)


@AGGREGATORS.register("bulyan")
class Bulyan(Krum):
    """Among clients that Krum picks one by one, the mean of the values nearest each median.

    El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning", 2018.

    Args:
        num_malicious_nodes: How many hostile clients it must withstand. A round needs four times
            that many clients, and three more. One with fewer replies changes nothing.
    """

    stock = flower.Bulyan  # type: ignore[assignment]
    copies = 5

    def fewest_replies(self) -> int:
        return 4 * self.num_malicious_nodes + 3

    def keywords(self, replies: int) -> dict[str, Any]:
        return dict(self) | {"selection_rule": _repeated_krum}

    def finish(self, total: Total, server: ServerState) -> ServerState:
        return server if len(total[1]) < self.fewest_replies() else super().finish(total, server)


class _UncollectedRecord(ArrayRecord):
    """Flower's Bulyan has each record collect all the process's garbage, which dwarfs the rule."""

    def to_numpy_ndarrays(self, *, keep_input: bool = True) -> list[np.ndarray]:
        return [(self[key] if keep_input else self.pop(key)).numpy() for key in list(self)]


def _repeated_krum(contents: list[RecordDict], malicious: int, count: int) -> list[RecordDict]:
    """The paper scores the rest anew after each pick, where Flower's default scores them once."""
    distances = compute_distances([only_arrays(content)[1] for content in contents])
    distances = np.triu(distances, 1) + np.triu(distances, 1).T  # So that ties are exact.
    rest, picked = list(range(len(contents))), []
    for _ in range(count):
        neighbours = max(len(rest) - malicious - 2, 1)
        scores = np.sort(distances[np.ix_(rest, rest)])[:, 1 : neighbours + 1].sum(1)
        picked.append(contents[rest.pop(scores.argmin())])
    for content in picked:
        key, arrays = only_arrays(content)
        content[key] = _UncollectedRecord(dict(arrays))
    return picked
