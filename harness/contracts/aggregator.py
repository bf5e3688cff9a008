"""The contract of an `Aggregator`."""

from dataclasses import replace

import torch

from meta import Params

from ..aggregation.aggregator import AGGREGATORS, Aggregator, Reply, ServerState
from ..channel.messages import cast_like
from ..core.randomness import borrowed_global_generators, torch_stream
from .promises import alike, check_settings, copied, promise

_CLIENTS = 12


def check_aggregator(
    aggregator: Aggregator, *, weights: Params | None = None, extras: Params | None = None
) -> None:
    """Check that an aggregator changes no argument, follows the replies, and can be resumed.

    Args:
        aggregator: It is shown rounds of twelve clients.
        weights: With `extras`, the server's tensors, if it needs certain ones.
    """
    check_settings(AGGREGATORS, aggregator)
    weights = weights or {"weight": torch.ones(3, 4), "scale": torch.tensor(2.0)}
    start = ServerState(0, _CLIENTS, weights, extras or {})

    def fresh() -> ServerState:
        return replace(start, memory=aggregator.initial_memory(start, _CLIENTS))

    first = _round(aggregator, fresh())
    promise(
        sum(float((weights[name] - weight).sum()) for name, weight in first.weights.items()) > 0,
        "An update is starting weights less final weights, so the server must subtract it.",
    )
    stored, unsaved = aggregator.save_memory(first.memory)
    promise(not unsaved, f"Its memory must be tensors, numbers and containers: {unsaved}.")
    resumed = replace(first, memory=aggregator.load_memory(fresh().memory, copied(stored)))
    promise(
        alike(_round(aggregator, first).weights, _round(aggregator, resumed).weights),
        "It must keep all that it remembers in the server's memory.",
    )


def _round(aggregator: Aggregator, server: ServerState) -> ServerState:
    server = replace(server, round=server.round + 1)
    generator, given = torch_stream(0, "contract", server.round), copied(server.weights)

    def positive(like: Params) -> Params:
        return {n: 0.1 + 0.1 * torch.rand(t.shape, generator=generator) for n, t in like.items()}

    with borrowed_global_generators(server.round):
        clients = sorted(aggregator.weights_to_send(server, range(_CLIENTS)))
        replies = [
            Reply(c, c + 1, positive(server.weights), positive(server.extras)) for c in clients
        ]
        sent, total = [copied(reply.update) for reply in replies], aggregator.start(server)
        for reply in replies:
            total = aggregator.add(total, reply)
        new = aggregator.finish(total, server)
    promise(
        alike(server.weights, given) and all(map(alike, sent, (r.update for r in replies))),
        "It must change neither the server's weights nor a reply in place.",
    )
    for part in ("weights", "extras"):
        found, like = getattr(new, part), getattr(server, part)
        promise(
            {n: t.shape for n, t in found.items()} == {n: t.shape for n, t in like.items()},
            f"The new {part} must have the names and shapes of the old.",
        )
    return replace(
        new, weights=cast_like(new.weights, given), extras=cast_like(new.extras, server.extras)
    )
