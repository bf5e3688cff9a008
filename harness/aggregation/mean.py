"""The mean of the replies, as one running sum."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from pydantic import PositiveFloat

from meta import Params

from .aggregator import AGGREGATORS, Aggregator, Reply, ServerState


@dataclass(eq=False)
class WeightedSum:
    """In float64, where neither many clients nor 16-bit weights lose digits."""

    update: Params
    extras: Params
    weight: float = 0.0

    @classmethod
    def empty(cls, server: ServerState) -> "WeightedSum":
        return cls(_zeros(server.weights), _zeros(server.extras))

    def add(self, reply: Reply, weight: float) -> "WeightedSum":
        for sums, tensors in ((self.update, reply.update), (self.extras, reply.extras)):
            for name, tensor in tensors.items():
                sums[name].add_(tensor, alpha=weight)
        self.weight += weight
        return self


@AGGREGATORS.register("mean")
class Mean(Aggregator):
    """Subtract the mean update from the weights, as FedAvg does.

    Any extras that the server broadcasts become the mean of the clients' extras.

    Args:
        weighted_by: Whether a client counts by its number of "examples", or all "clients" count
            alike.
        rate: The server's learning rate, which multiplies the mean update.
    """

    takes_only_the_mean = True

    weighted_by: Literal["examples", "clients"] = "examples"
    rate: PositiveFloat = 1.0

    def start(self, server: ServerState) -> WeightedSum:
        return WeightedSum.empty(server)

    def add(self, total: WeightedSum, reply: Reply) -> WeightedSum:
        return total.add(reply, reply.examples if self.weighted_by == "examples" else 1)

    def finish(self, total: WeightedSum, server: ServerState) -> ServerState:
        step = self.rate / total.weight
        weights = {name: w - step * total.update[name] for name, w in server.weights.items()}
        extras = {name: tensor / total.weight for name, tensor in total.extras.items()}
        return replace(server, weights=weights, extras=extras)


def _zeros(like: Params) -> Params:
    return {name: torch.zeros(tensor.shape, dtype=torch.float64) for name, tensor in like.items()}
