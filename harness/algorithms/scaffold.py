"""Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020."""

from dataclasses import replace

import torch
from pydantic import PositiveFloat

from meta import Params

from ..aggregation.aggregator import ServerState
from ..aggregation.mean import Mean, WeightedSum
from ..channel.messages import Broadcast
from ..core.registry import SettingError
from ..modalities.examples import Examples
from ..privacy.distortion import Distortion
from ..privacy.events import PostProcessing
from ..training.local import LocalTraining
from .algorithm import ALGORITHMS, ClientAlgorithm, ClientContext, ClientResult, check_sgd


@ALGORITHMS.register("scaffold")
class Scaffold(ClientAlgorithm):
    """Control variates, the server's `c` and each client's `c_i`, correct the clients' drift.

    A client steps along `gradient - c_i + c`, and sends the change in `c_i` beside its update.
    That change is the paper's option II, which takes no further gradient.

    Args:
        server_learning_rate: The global step size.
    """

    server_learning_rate: PositiveFloat = 1.0

    def initial_extras(self, weights: Params) -> Params:
        return {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def client_update(
        self, broadcast: Broadcast, state: Params, examples: Examples, context: ClientContext
    ) -> ClientResult:
        c, c_i = broadcast.extras, state or self.initial_extras(broadcast.weights)
        correction = {name: c[name] - c_i[name] for name in c}

        def corrected(weights: Params, gradient: Params) -> Params:
            return gradient | {
                name: term.to(weights[name].dtype) + gradient.get(name, 0)
                for name, term in correction.items()
            }

        update = context.train(broadcast.weights, examples, corrected)
        steps = len(context.training.schedule(len(examples)))
        rate = context.training.optimizer.learning_rate
        change = {name: update[name] / (steps * rate) - c[name] for name in c}
        return ClientResult(update, change, state={name: c_i[name] + change[name] for name in c})

    def client_training(self, training: LocalTraining) -> LocalTraining:
        why = "SCAFFOLD reads a client's mean gradient from its update"
        check_sgd(training, why)
        if training.optimizer.sgd_momentum:
            raise SettingError("training.optimizer.sgd_momentum", f"{why}, so this must be 0.")
        if training.proximal_mu:
            raise SettingError("training.proximal_mu", f"{why}, so this must be 0.")
        if not training.optimizer.learning_rate:
            raise SettingError("training.optimizer.learning_rate", f"{why}, so this cannot be 0.")
        return training

    def aggregator(self) -> Mean:
        return ControlledMean(weighted_by="clients", rate=self.server_learning_rate)

    def refused_settings(self) -> dict[str, str]:
        return {"aggregator": "only SCAFFOLD's own keeps the server's control variate."}

    def distortion(self) -> Distortion:
        return Distortion(unknown=True)  # The variates shift the update, and no field says that.

    def privacy_event(self) -> PostProcessing:
        return PostProcessing()


class ControlledMean(Mean):
    """Keeps `c` the mean of all clients' variates, whether or not they took part."""

    def finish(self, total: WeightedSum, server: ServerState) -> ServerState:
        c = {name: c + total.extras[name] / server.clients for name, c in server.extras.items()}
        return replace(super().finish(total, server), extras=c)
