"""A message that really arrived, and the attacker's view of it."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from meta import Params

from ..channel.channel import Channel
from ..channel.messages import Broadcast
from ..core.errors import InputError
from ..modalities.inputs import Inputs
from ..models.copying import copy_model
from ..models.state import load_tensors_into, trainable_parameters
from ..training.local import LocalTraining
from .observation import Observation


@dataclass(frozen=True, eq=False)
class Received:
    """One client's message, as it arrived, once it has passed the server's checks.

    Attributes:
        examples: Its `num-examples`, or 1 if it has none.
        statistics: Its running statistics, whether or not they changed.
    """

    round: int
    client: int
    examples: float
    payload: bytes
    statistics: Params
    broadcast: Broadcast
    channel: Channel
    caveats: tuple[str, ...] = ()

    def observation(
        self, model: nn.Module, inputs: Inputs, training: LocalTraining, **known: Any
    ) -> Observation:
        """All that the server knows of this message, for an attack.

        Args:
            model: Gives the structure and the mode, and is not changed. The Observation has a copy,
                at the weights that the client was sent. The update must cover only weights that it
                trains, which `model=` on both ends of the channel ensures.
            inputs: What the model takes, such as an `ImageInput`. If it was given no count, it
                takes the message's `num-examples`.
            training: The client's optimizer, batch size and epochs.
            **known: Further fields of `Observation`, such as granted `labels` or a `loss_fn` other
                than cross-entropy. An attack replays extras only if it is told the `algorithm`.
        """
        # A replay would train a frozen weight that the message covers, and the client did not.
        trained = trainable_parameters(model) or dict(model.named_parameters())
        if others := [name for name in self.broadcast.weights if name not in trained]:
            raise InputError(
                f"The update covers {others[0]!r}, which this model does not train. Pass model=, "
                "or name what is not trained as buffers=, to both channel_mod and ChannelStrategy."
            )
        model = copy_model(model)
        own: Params = dict(model.named_parameters(remove_duplicate=False))
        own |= model.named_buffers(remove_duplicate=False)
        sent = self.broadcast.weights | self.broadcast.statistics
        load_tensors_into(own, {name: value for name, value in sent.items() if name in own})
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name in self.broadcast.weights)

        caveats = [*known.pop("caveats", ()), *self.caveats]
        if self.channel.error_feedback and self.round > 1:
            caveats.append(
                "The message may include a residual from earlier rounds, which is private."
            )
        if self.broadcast.extras and known.get("algorithm") is None:
            caveats.append(
                f"The message also holds extras, such as {min(self.broadcast.extras)!r}, which "
                "may give the data away. An attack replays them only if it is told the algorithm."
            )
        known.setdefault("broadcast_extras", self.broadcast.extras)
        if "count" not in inputs.model_fields_set and self.examples == int(self.examples):
            inputs = inputs.with_count(int(self.examples))
        if self.examples != 1 and inputs.known_count not in (None, self.examples):
            caveats.append(
                f"The message reports {self.examples:g} examples, and the attack was told that "
                f"there are {inputs.known_count}."
            )
        return Observation(
            model=model,
            payload=self.payload,
            inputs=inputs,
            training=training,
            channel=self.channel,
            caveats=tuple(caveats),
            **known,
        )
