"""The seam for a client's side of a round."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn

from meta import Params, optim
from meta.params import LossFunction

from ..aggregation.aggregator import Aggregator
from ..aggregation.mean import Mean
from ..channel.messages import Broadcast
from ..core.registry import Registry, SettingError
from ..modalities.examples import Examples
from ..privacy.distortion import Distortion, Stage
from ..privacy.events import PostProcessing, PrivacyEvent
from ..training.local import Correction, LocalTraining
from ..training.optimizers import OPTIMIZERS


@dataclass(frozen=True, eq=False)
class ClientContext:
    """Where a client stands, and its way to train.

    Attributes:
        client: Its number, counted from 0.
        round: Counted from 1.
        generator: Its private randomness in this round.
        training: Its settings, with this round's learning rate.
    """

    client: int
    round: int
    generator: torch.Generator
    training: LocalTraining
    _update: Callable[[Params, Examples, Correction | None], Params] = field(repr=False)

    def train(
        self, weights: Params, examples: Examples, correction: Correction | None = None
    ) -> Params:
        """The update, `weights` less where the client's steps on `examples` take them.

        A client takes real steps, and an attacker's replay differentiable ones.

        Args:
            weights: Those that are shared. The client supplies its local ones.
            examples: In the order of their batches.
            correction: `(weights, gradient) -> gradient`, applied before each step.
        """
        return self._update(weights, examples, correction)


@dataclass(frozen=True, eq=False)
class ClientResult:
    """What a client's round comes to.

    Attributes:
        update: The weights that it was sent, less its final weights.
        extras: Sent through the channel with the update. Shaped like the broadcast's extras.
        state: Kept until this client's next round, and never sent.
        metrics: Averaged into the round's line. They are the simulator's measurement: the server
            does not see them, and no epsilon covers them.
    """

    update: Params
    extras: Params = field(default_factory=dict)
    state: Params = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)


class ClientAlgorithm(Stage):
    """The base class for what a client does in a round.

    As it stands this is FedAvg. A subclass overrides what its paper changes, and is registered in
    `ALGORITHMS`. Most override `client_update`, a pure function of the server's broadcast, the
    client's own state, its examples and a context. A client runs it with its real optimizer and an
    attacker with a differentiable one, so the algorithm is written once.

    An algorithm may send *extras* beside the update. They go through the defences and the
    compressor with it, count in `bytes_up`, and are part of an Observation. Its *state* is stored
    for a resume and never sent. `local_weights` names weights that stay with each client, and
    `aggregator` brings the server's side.

    DP-SGD gives an epsilon under your own `client_update` only if `privacy_event` returns
    `PostProcessing()`. An algorithm that leaves `client_update` alone declares that by itself, and
    declares its message exact.
    """

    personalises: ClassVar[bool] = False
    """Whether its model is meant to be adapted, so that a run measures that unasked."""
    sends_its_state: ClassVar[bool] = False
    """Whether a client's state follows from its earlier messages. Behind an exact channel the
    server then knows it, and so it is in the Observation."""

    def client_update(
        self, broadcast: Broadcast, state: Params, examples: Examples, context: ClientContext
    ) -> ClientResult:
        """One round. It changes none of its arguments. `state` is empty in a client's first."""
        return ClientResult(context.train(broadcast.weights, examples))

    def train_personal(
        self,
        model: nn.Module,
        broadcast: Broadcast,
        examples: Examples,
        training: LocalTraining,
        loss_fn: LossFunction,
    ) -> None:
        """Train, in place, a second model that the client keeps and the `personal_` scores are of.

        `model` is as the last call left it, and at first the broadcast one. Nothing that is done
        here reaches the message.
        """

    def initial_extras(self, weights: Params) -> Params:
        """What the server sends beside `weights` in round 1, and each client sends back."""
        return {}

    def gradient_shift(self, extras: Params, state: Params) -> Params:
        """A constant that `client_update` adds to each step's gradient. Attacks take it out."""
        return {}

    def local_weights(self, model: nn.Module) -> Collection[str]:
        """The names of the weights and statistics that each client keeps to itself."""
        return ()

    def client_training(self, training: LocalTraining) -> LocalTraining:
        """The user's `training`, with the settings that this algorithm decides."""
        return training

    def aggregator(self) -> Aggregator:
        """The server's side of this algorithm. By default it is the mean, weighted by examples."""
        return Mean()

    def refused_settings(self) -> dict[str, str]:
        """A federation's settings that must stay unset with this algorithm, and why."""
        return {}

    @property
    def only_trains(self) -> bool:
        """Whether a client's message comes from its `LocalTraining` and nothing else."""
        return type(self).client_update is ClientAlgorithm.client_update

    @property
    def has_personal_model(self) -> bool:
        return type(self).train_personal is not ClientAlgorithm.train_personal

    def distortion(self) -> Distortion:
        """How the message differs from that of plain training. Attacks choose a method by it."""
        return Distortion(unknown=not self.only_trains)

    def privacy_event(self) -> PrivacyEvent | None:
        """`PostProcessing()` if the examples are used only in one call of `context.train`."""
        return PostProcessing() if self.only_trains else None

    def __init_subclass__(cls, **options: Any) -> None:
        for declaration in {"distortion", "privacy_event"} - vars(cls).keys():
            setattr(cls, declaration, vars(ClientAlgorithm)[declaration])
        super().__init_subclass__(**options)


ALGORITHMS: Registry[ClientAlgorithm] = Registry("client algorithm", ClientAlgorithm)
"""The client algorithms, by the names that the setting `strategy` takes."""


def check_sgd(training: LocalTraining, why: str) -> None:
    """Refuse an optimizer whose steps are not linear in the gradients."""
    config = training.optimizer
    if not isinstance(OPTIMIZERS.build(config.optimizer).twin({}, config), optim.SGD):
        raise SettingError(
            "training.optimizer", f"{why}, and {config.optimizer!r} does not allow that. Use 'sgd'."
        )


def imposed(training: LocalTraining, **settings: Any) -> LocalTraining:
    """`training` with `settings`. The user's own value for one of them is refused, not dropped."""
    for key, value in settings.items():
        if getattr(training, key) not in (getattr(LocalTraining(), key), value):
            raise SettingError(f"training.{key}", "the strategy sets this, to another value.")
    return training.model_copy(update=settings)
