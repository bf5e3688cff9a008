"""Messages that clients make for an audit alone: probes, and answers to crafted weights."""

from dataclasses import replace

import torch

from ..channel.messages import Broadcast, for_the_wire
from ..core.errors import InputError
from ..core.randomness import derive_seed, numpy_stream, torch_stream
from ..crafted import craft
from ..modalities.examples import Examples
from ..models.state import load_tensors_into, named_tensors, same_values
from ..observation.received import Received
from .calls import Call
from .client import Client
from .config import ProbeSize
from .downlink import sent_down
from .federation import Federation


def probe_examples(
    federation: Federation, client: int, server_round: int, size: ProbeSize
) -> Examples:
    """A draw of its own from the examples that the client does not hold out."""
    when = federation.config.seed, f"probe of {size}", server_round, client
    examples, stream = federation.split(client)[0], torch_stream(*when)
    if isinstance(size, int):
        examples = examples.sample(size, numpy_stream(*when))
    shuffled = examples.subset(torch.randperm(len(examples), generator=stream))
    return federation.prepared(client, shuffled, stream)


def crafted_broadcast(
    federation: Federation, honest: Broadcast, server_round: int, count: int
) -> Broadcast:
    """What clients receive, through the downlink, from a server that chooses the weights.

    `count` is the most examples that one of them answers with.
    """
    config, model = federation.config, federation.new_model()
    tensors, seed = named_tensors(model), derive_seed(config.seed, "crafted", server_round)
    load_tensors_into(tensors, honest.weights | honest.statistics)
    public = federation.data.test_examples().to(federation.device)
    chosen = craft(model, public, federation.training_in(server_round), seed, count=count)
    for name in federation.local:
        if name in chosen and not same_values(chosen[name], tensors[name]):
            raise InputError(f"the server must choose {name!r}, which clients keep to themselves.")
    weights = for_the_wire({name: chosen.get(name, w) for name, w in honest.weights.items()})
    broadcast = replace(honest, weights=weights)
    return sent_down(broadcast, config.downlink, config.seed, server_round)[0]


def side_message(
    client: Client, like: Received, examples: Examples, state: bytes | None, seed: int
) -> Received:
    """The message that the sender of `like` makes from `examples`, on `like`'s broadcast.

    The state that it leaves is dropped. If the server would refuse it, this raises `InputError`.
    """
    call = Call("train", like.client, like.round, like.broadcast, state)
    answer = client.side_message(call, examples, seed)
    _, _, changed = answer.decoded(like.broadcast, like.channel)
    statistics, payload = like.broadcast.statistics | changed, answer.files["update"]
    return replace(like, examples=answer.examples, payload=payload, statistics=statistics)
