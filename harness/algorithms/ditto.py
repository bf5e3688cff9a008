"""Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", 2021."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import nn

from meta.params import LossFunction

from ..channel.messages import Broadcast
from ..modalities.examples import Examples
from ..training.local import LocalTraining, proximal
from ..training.rules import Plain
from .algorithm import ALGORITHMS, ClientAlgorithm


@ALGORITHMS.register("ditto")
class Ditto(ClientAlgorithm):
    """FedAvg, while each client also trains a personal model that is pulled towards the global one.

    The personal model is never sent, and `personal_accuracy` is its score. Only a client that has
    never trained adapts by `personalisation.steps` instead.

    Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", 2021.

    Args:
        personal_lambda: The strength of that pull. At 0, each client learns alone.
        personal_epochs: The personal model's epochs in a round. By default, the global model's.
    """

    personalises = True
    personal_lambda: NonNegativeFloat = 0.1
    personal_epochs: PositiveInt | None = None

    def train_personal(
        self,
        model: nn.Module,
        broadcast: Broadcast,
        examples: Examples,
        training: LocalTraining,
        loss_fn: LossFunction,
    ) -> None:
        # The model never leaves the client, so it needs no private rule.
        own = {"rule": Plain(), "proximal_mu": 0, "epochs": self.personal_epochs or training.epochs}
        pull = proximal(self.personal_lambda, broadcast.weights)
        training.model_copy(update=own).run(model, examples, loss_fn=loss_fn, correction=pull)
