"""One message, and what its server knows of how it was made."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from meta import Params
from meta.params import LossFunction

from ..algorithms.algorithm import ClientAlgorithm, ClientContext
from ..channel.channel import Channel
from ..channel.messages import Broadcast, joined, parted
from ..channel.parts import check_shapes
from ..channel.payload import fingerprint
from ..core.errors import InputError
from ..core.randomness import torch_stream
from ..core.sharing import share_frozen
from ..modalities.examples import Examples
from ..modalities.inputs import Inputs
from ..models.architecture import Blueprint, has_base
from ..models.state import trainable_parameters, unfrozen
from ..training.local import Correction, LocalTraining, one_gradient

LACKS_STATE = "The client's algorithm had state from earlier rounds, which the attack lacks."
LACKS_WEIGHTS = "The client had trained weights of its own. The attack has their initial values."


@dataclass(frozen=True, eq=False, kw_only=True)
class ObservedMessage:
    """The fields of an `Observation`, and their checks."""

    model: nn.Module = field(repr=False)
    payload: bytes = field(repr=False)
    inputs: Inputs
    training: LocalTraining | None = None
    channel: Channel = field(default_factory=Channel)
    loss_fn: LossFunction = cross_entropy
    labels: Tensor | None = None
    statistics: Params | None = field(default=None, repr=False)
    blueprint: Blueprint | None = None
    caveats: tuple[str, ...] = ()
    clients: tuple[int, ...] | None = None
    algorithm: ClientAlgorithm | None = None
    round: int = 1
    client: int = 0
    broadcast_extras: Params = field(default_factory=dict, repr=False)
    algorithm_state: Params = field(default_factory=dict, repr=False)
    local_weights: tuple[str, ...] = ()
    probe: bool = False
    crafted: bool = False
    update: Params = field(init=False, repr=False)
    extras: Params = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.inputs, Inputs):
            raise InputError(
                f"inputs must be a description such as ImageInput, not {self.inputs!r}."
            )
        object.__setattr__(self, "model", self.inputs.callable(self.model))
        if self.loss_fn is cross_entropy:
            object.__setattr__(self, "loss_fn", self.inputs.cross_entropy_for(self.model))
        if has_base(self.model, self.blueprint):
            share_frozen(self.model)
        if self.clients is not None:
            self._check_clients(self.clients)
        weights = trainable_parameters(self.model)
        frozen = dict(self.model.named_parameters()).keys() - weights.keys()
        if unknown := sorted(set(self.local_weights) - frozen):
            raise InputError(
                f"The local weight {unknown[0]!r} is no parameter outside the message."
            )
        device = next(self.model.parameters()).device
        broadcast_extras = {name: t.to(device) for name, t in self.broadcast_extras.items()}
        like = joined(weights, broadcast_extras)
        sent = self.channel.receive(self.payload, origin=fingerprint(weights), like=like)
        update, extras = parted({name: t.to(like[name]) for name, t in sent.items()}, weights)
        object.__setattr__(self, "broadcast_extras", broadcast_extras)
        state = {name: t.to(device) for name, t in self.algorithm_state.items()}
        object.__setattr__(self, "algorithm_state", state)
        object.__setattr__(self, "update", update)
        object.__setattr__(self, "extras", extras)
        if self.labels is not None:
            labels = torch.atleast_1d(torch.as_tensor(self.labels)).detach().clone()
            if (count := self.inputs.known_count) not in (None, len(labels)):
                raise InputError(f"There are {len(labels)} labels for {count} {self.inputs.noun}s.")
            object.__setattr__(self, "labels", labels)
        if self.statistics is not None:
            buffers = dict(self.model.named_buffers())
            known = {name: buffers[name] for name in self.statistics if name in buffers}
            check_shapes({n: t.shape for n, t in self.statistics.items()}, known, "statistics")
            granted = {name: t.detach().clone() for name, t in self.statistics.items()}
            object.__setattr__(self, "statistics", granted)

    def replay(
        self,
        examples: Examples,
        *,
        model: nn.Module | None = None,
        loss_fn: LossFunction | None = None,
    ) -> Params:
        """What one client with `examples` would have handed to the channel, differentiably.

        That is its update and, under names that start with `extras/`, its extras. `model` and
        `loss_fn` run in place of the Observation's.
        """
        model = self.model if model is None else model
        loss_fn = self.loss_fn if loss_fn is None else loss_fn
        weights = {name: weight.detach() for name, weight in trainable_parameters(model).items()}
        defences, training = self.channel.defences, self.training
        if training is None:
            return one_gradient(model, weights, examples, loss_fn, defences)

        local = {name: model.get_parameter(name).detach() for name in self.local_weights}

        def train(weights: Params, examples: Examples, correction: Correction | None) -> Params:
            settings = {"loss_fn": loss_fn, "defences": defences, "correction": correction}
            with unfrozen(model, local):
                update = training.replay(model, examples, weights=weights | local, **settings)  # type: ignore[arg-type]
            # As on the client, a second call goes on from where this one left the local weights.
            local.update({name: weight - update.pop(name) for name, weight in local.items()})
            return update

        if self.algorithm is None:
            return train(weights, examples, None)
        draws = torch_stream(0, "replayed algorithm")
        context = ClientContext(self.client, self.round, draws, training, train)
        broadcast = Broadcast(weights, self.broadcast_extras)
        result = self.algorithm.client_update(broadcast, self.algorithm_state, examples, context)
        return joined(result.update, result.extras)

    def _check_clients(self, clients: tuple[int, ...]) -> None:
        count, nouns = self.inputs.known_count, f"{self.inputs.noun}s"
        if not all(type(size) is int and size > 0 for size in clients):
            raise InputError(f"clients must be positive numbers of {nouns}, not {clients}.")
        if count not in (None, sum(clients)):
            raise InputError(f"The clients hold {sum(clients)} {nouns}, not {count}.")
