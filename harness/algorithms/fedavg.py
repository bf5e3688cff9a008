"""McMahan et al., "Communication-Efficient Learning of Deep Networks", 2017."""

from .algorithm import ALGORITHMS, ClientAlgorithm


@ALGORITHMS.register("fedavg")
class FedAvg(ClientAlgorithm):
    """The mean of the clients' weights, weighted by their examples.

    McMahan et al., "Communication-Efficient Learning of Deep Networks", 2017.
    """
