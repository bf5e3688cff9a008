"""Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", 2018."""

from pydantic import PositiveFloat

from ..aggregation.mean import Mean
from .algorithm import ALGORITHMS, ClientAlgorithm


@ALGORITHMS.register("reptile")
class Reptile(ClientAlgorithm):
    """Move `step_size` of the way to the clients' mean weights, each client counting once.

    This is meta-learning with each client as a task, so judge it by `personal_accuracy`. Another
    `aggregator` is refused.

    Nichol, Achiam and Schulman, "On First-Order Meta-Learning Algorithms", 2018.
    """

    personalises = True
    step_size: PositiveFloat = 0.5

    def aggregator(self) -> Mean:
        return Mean(weighted_by="clients", rate=self.step_size)

    def refused_settings(self) -> dict[str, str]:
        return {"aggregator": "Reptile is its aggregator, and with another it would be FedAvg."}
