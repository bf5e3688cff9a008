"""Li et al., "Federated Optimization in Heterogeneous Networks", 2020."""

from pydantic import PositiveFloat

from ..training.local import LocalTraining
from .algorithm import ALGORITHMS, ClientAlgorithm, imposed


@ALGORITHMS.register("fedprox")
class FedProx(ClientAlgorithm):
    """FedAvg whose clients are pulled back towards the global weights.

    Li et al., "Federated Optimization in Heterogeneous Networks", 2020.

    Args:
        proximal_mu: The strength of the pull. Each step adds `mu * (weights - global weights)` to
            the gradient.
    """

    proximal_mu: PositiveFloat = 0.01

    def client_training(self, training: LocalTraining) -> LocalTraining:
        return imposed(training, proximal_mu=self.proximal_mu)
