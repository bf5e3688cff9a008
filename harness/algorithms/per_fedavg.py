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

    Under the rule `dp-sgd`, each use of the examples within that gradient is a private step.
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
