"""Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization", 2020."""

from dataclasses import dataclass, replace

from ..aggregation.aggregator import Aggregator, Reply, ServerState
from ..aggregation.mean import WeightedSum
from ..core.registry import SettingError
from ..training.local import LocalTraining
from .algorithm import ALGORITHMS, ClientAlgorithm, check_sgd


@ALGORITHMS.register("fednova")
class FedNova(ClientAlgorithm):
    """Normalised averaging: a client that takes more steps does not count for more.

    Clients send FedAvg's message. The server knows their steps from their numbers of examples, so
    it normalises, and no defence or compressor can distort the factor.

    It needs SGD, with or without momentum or `training.proximal_mu`. Another `aggregator` and
    `keep_optimizer_state` are refused.

    Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
    Optimization", 2020.
    """

    def client_training(self, training: LocalTraining) -> LocalTraining:
        check_sgd(training, "FedNova needs an update that is a weighted sum of gradients")
        if training.proximal_mu * training.optimizer.learning_rate >= 1:
            raise SettingError(
                "training.proximal_mu", "FedNova needs this below 1 / the learning rate."
            )
        return training

    def aggregator(self) -> Aggregator:
        return NormalisedMean()

    def refused_settings(self) -> dict[str, str]:
        return {
            "aggregator": "FedNova is its aggregator, and with another it would be FedAvg.",
            "keep_optimizer_state": "FedNova's normalisation is for a momentum that starts at 0.",
        }


@dataclass(eq=False)
class _Total:
    training: LocalTraining
    normalised: WeightedSum
    examples: float = 0.0
    steps: float = 0.0
    """Each client's, times its examples."""


class NormalisedMean(Aggregator):
    """`x -= tau_eff * sum(p_i * update_i / |a_i|)`, where `p_i` is a share of the examples."""

    def start(self, server: ServerState) -> _Total:
        return _Total(server.training, WeightedSum.empty(server))

    def add(self, total: _Total, reply: Reply) -> _Total:
        tau = len(total.training.schedule(int(reply.examples)))
        norm = accumulation_norm(total.training, tau)
        total.normalised.add(reply, reply.examples / norm)
        total.examples += reply.examples
        # As in the authors' code, a proximal term does not shorten the effective step.
        total.steps += reply.examples * (tau if total.training.proximal_mu else norm)
        return total

    def finish(self, total: _Total, server: ServerState) -> ServerState:
        tau_eff, sums = total.steps / total.examples, total.normalised.update
        weights = {n: w - tau_eff * sums[n] / total.examples for n, w in server.weights.items()}
        return replace(server, weights=weights)


def accumulation_norm(training: LocalTraining, steps: int) -> float:
    """The paper's `|a|`: the sum of the weights with which the steps' gradients enter an update."""
    momentum = training.optimizer.sgd_momentum
    pull = training.optimizer.learning_rate * training.proximal_mu
    norm = velocity = 0.0
    for _ in range(steps):
        velocity = momentum * velocity + 1 - pull * norm
        norm += velocity
    return norm
