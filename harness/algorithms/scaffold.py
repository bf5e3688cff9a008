"""Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020."""

from dataclasses import replace

import torch
from pydantic import PositiveFloat

from meta import Params

from ..aggregation.aggregator import Aggregator, Reply, ServerState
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

    A control variate is an estimate of a mean gradient: `c_i` of one client's, and `c` of the
    federation's. A client steps along `gradient - c_i + c`, and sends the change in `c_i` beside
    its update, so a message is twice the size. That change is the paper's option II, which takes no
    further gradient. It is sent multiplied by the client's steps and rate, which puts it in the
    update's units. Otherwise top-k or a clip, which see the two together, would keep only the
    larger.

    It needs plain SGD, each client counts once, and another `aggregator` is refused. Behind a
    channel that loses nothing, the server can add up a client's `c_i` from its earlier messages, so
    an Observation has it.

    Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning", 2020.

    Args:
        server_learning_rate: Multiplies the mean update on the server.
    """

    sends_its_state = True
    server_learning_rate: PositiveFloat = 1.0

    def initial_extras(self, weights: Params) -> Params:
        return {name: torch.zeros_like(weight) for name, weight in weights.items()}

    def gradient_shift(self, extras: Params, state: Params) -> Params:
        return {name: c - state.get(name, 0) for name, c in extras.items()}

    def client_update(
        self, broadcast: Broadcast, state: Params, examples: Examples, context: ClientContext
    ) -> ClientResult:
        c, correction = broadcast.extras, self.gradient_shift(broadcast.extras, state)

        def corrected(weights: Params, gradient: Params) -> Params:
            return gradient | {
                name: term.to(weights[name].dtype) + gradient.get(name, 0)
                for name, term in correction.items()
            }

        update = context.train(broadcast.weights, examples, corrected)
        length = _path_length(context.training, len(examples))
        change = {name: update[name] - length * c[name] for name in c}
        c_i = {name: state.get(name, 0) + change[name] / length for name in c}
        return ClientResult(update, change, state=c_i)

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

    def aggregator(self) -> Aggregator:
        return ControlledMean(rate=self.server_learning_rate)

    def refused_settings(self) -> dict[str, str]:
        return {"aggregator": "only SCAFFOLD's own keeps the server's control variate."}

    def distortion(self) -> Distortion:
        return Distortion(unknown=True)  # The variates shift the update, and no field says that.

    def privacy_event(self) -> PostProcessing:
        return PostProcessing()


_Total = tuple[LocalTraining, WeightedSum]


class ControlledMean(Aggregator):
    """Each client counts once. `c` stays the mean of all variates, absent clients' too."""

    rate: PositiveFloat

    def start(self, server: ServerState) -> _Total:
        return server.training, WeightedSum.empty(server)

    def add(self, total: _Total, reply: Reply) -> _Total:
        training, sums = total
        length = _path_length(training, int(reply.examples))
        change = {name: tensor / length for name, tensor in reply.extras.items()}
        return training, sums.add(replace(reply, extras=change), 1)

    def finish(self, total: _Total, server: ServerState) -> ServerState:
        _, sums = total
        c = {name: c + sums.extras[name] / server.clients for name, c in server.extras.items()}
        return replace(Mean(rate=self.rate).finish(sums, server), extras=c)


def _path_length(training: LocalTraining, examples: int) -> float:
    """The paper's `K * eta_l`, which takes a mean gradient to an update."""
    return len(training.schedule(examples)) * training.optimizer.learning_rate
