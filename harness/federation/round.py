"""One round on the server: broadcast, fold the replies in as they arrive, and step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from meta import Params

from ..aggregation.aggregator import Reply, ServerState
from ..channel.messages import Broadcast, MeanStatistics
from ..core.errors import InputError, RunError
from ..core.randomness import borrowed_global_generators, derive_seed
from ..observation.received import Received
from .calls import Answer
from .downlink import sent_down
from .federation import Federation

Ask = Callable[[dict[int, Broadcast]], Iterator[tuple[int, Answer]]]


@dataclass
class Outcome:
    """What became of a round's messages.

    Attributes:
        state: The server's, after the round.
        senders: Every client that was asked, whatever came of it.
        metrics: Those of each reply that was used.
    """

    state: ServerState
    statistics: Params
    senders: list[int] = field(default_factory=list)
    metrics: list[dict[str, float]] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0
    is_skipped: bool = False


def play_round(
    federation: Federation,
    state: ServerState,
    statistics: Params,
    ask: Ask,
    keep_state: Callable[[int, bytes], None],
    capture: Callable[[Received], None],
) -> Outcome:
    """`keep_state` gets the state behind each reply that is used, and `capture` chosen messages."""
    aggregator, channel, seed = federation.aggregator, federation.channel, federation.config.seed
    outcome = Outcome(state, statistics)
    broadcasts = _broadcasts(federation, outcome)
    total, mean = aggregator.start(state), MeanStatistics(statistics)
    captured = set(federation.participation.captured(state.round))
    for client, answer in ask(broadcasts):
        outcome.senders.append(client)
        outcome.bytes_up += answer.size()
        try:
            update, extras, changed = answer.decoded(broadcasts[client], channel)
        except InputError as error:
            outcome.failures[client] = str(error)
            continue
        total = aggregator.add(total, Reply(client, answer.examples, update, extras))
        mean.add(changed, answer.examples)
        outcome.metrics.append(answer.metrics)
        if client in captured:
            message = answer.examples, answer.files["update"], statistics | changed
            capture(Received(state.round, client, *message, broadcasts[client], channel))
        if answer.state is not None:  # After the capture, which reads the state before the round.
            keep_state(client, answer.state)

    if outcome.failures and not outcome.metrics:
        client, why = next(iter(outcome.failures.items()))
        raise RunError(
            f"Round {state.round} had no good reply to aggregate. Client {client}: {why}"
        )
    outcome.is_skipped = not outcome.metrics and aggregator.needs_replies
    if not outcome.is_skipped:
        with borrowed_global_generators(derive_seed(seed, "aggregate", state.round)):
            outcome.state, outcome.statistics = aggregator.finish(total, state), mean.result()
    return outcome


def _broadcasts(federation: Federation, outcome: Outcome) -> dict[int, Broadcast]:
    """What each of the round's clients receives, in their order. It adds up `bytes_down`."""
    config, state = federation.config, outcome.state
    present = federation.participation.present(state.round)
    with borrowed_global_generators(derive_seed(config.seed, "configure", state.round)):
        chosen = federation.aggregator.weights_to_send(state, present) if present else {}
    sent = {
        key: sent_down(
            Broadcast(weights, state.extras, outcome.statistics),
            config.downlink,
            config.seed,
            state.round,
        )
        for key, weights in {id(weights): weights for weights in chosen.values()}.items()
    }
    outcome.bytes_down = sum(sent[id(weights)][1] for weights in chosen.values())
    return {client: sent[id(chosen[client])][0] for client in sorted(chosen)}
