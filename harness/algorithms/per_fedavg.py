"""Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning", 2020."""

from pydantic import PositiveFloat, PositiveInt

from ..aggregation.mean import Mean
from ..training import rules
from ..training.local import LocalTraining
from ..training.private_per_fedavg import PrivatePerFedAvg
from .algorithm import ALGORITHMS, ClientAlgorithm, imposed


@ALGORITHMS.register("per-fedavg")
class PerFedAvg(ClientAlgorithm):
    """Clients follow MAML's gradient, and each counts once in the mean.

    The federation thus learns weights that a client can adapt in a few steps, which
    `personal_accuracy` measures. Each training step adapts on half of its batch and takes the loss
    on the other half. The paper's Hessian term has a third batch, and here it shares the first.

    Under the rule `dp-sgd`, no batch is split. Each gradient and each product with the Hessian
    takes its own Poisson sample, clip and noise. One step then spends as much privacy as
    `2 * inner_steps + 1` steps of DP-SGD, or `inner_steps + 1` at first order.

    Fallah, Mokhtari and Ozdaglar, "Personalized Federated Learning", 2020.

    Args:
        inner_lr: The learning rate of the adaptation.
        inner_steps: How many steps the adaptation takes.
        first_order: Leave out the second derivatives, which is cheaper and approximate.
    """

    personalises = True
    inner_lr: PositiveFloat = 0.05
    inner_steps: PositiveInt = 1
    first_order: bool = False

    def client_training(self, training: LocalTraining) -> LocalTraining:
        if type(rule := training.rule) is rules.DPSGD:
            private = PrivatePerFedAvg(**rule.model_dump(), **dict(self))
            return training.model_copy(update={"rule": private})
        return imposed(training, rule=rules.PerFedAvg(**dict(self)))

    def aggregator(self) -> Mean:
        return Mean(weighted_by="clients")
