"""Turn one client's message into an Observation."""

from collections.abc import Iterator
from typing import Any

from meta import Params

from ..channel.payload import from_bytes
from ..core.storage import under_prefix
from ..modalities.examples import Examples
from ..observation import Observation
from ..observation.message import LACKS_STATE, LACKS_WEIGHTS
from ..observation.received import Received
from .federation import Federation


def observe(
    federation: Federation,
    received: Received,
    examples: Examples,
    state: bytes | None = None,
    *,
    probe: bool = False,
    crafted: bool = False,
) -> Observation:
    """The attacker's view of the message that a client made from `examples`.

    `state` is what the client started from. The caveats say which kinds there were. Statistics
    that travel are part of the message, so they need no grant.
    """
    grants = federation.config.capture.grants
    held = from_bytes(state)[0] if state else {}
    known: dict[str, Any] = {}
    if not federation.algorithm.only_trains:
        known = {"algorithm": federation.algorithm, "broadcast_extras": received.broadcast.extras}
        known |= {"round": received.round, "client": received.client}
        if _server_knows_state(federation):
            known["algorithm_state"] = under_prefix("algorithm", held)
    return received.observation(
        federation.new_model(),
        examples.description(),
        federation.training_in(received.round),
        loss_fn=federation.task.loss_fn,
        labels=examples.truth()["labels"] if "labels" in grants else None,
        statistics=received.statistics or None,
        blueprint=federation.blueprint,
        caveats=tuple(_caveats(federation, received, held)),
        local_weights=tuple(name for name in federation.roles.trained if name in federation.local),
        probe=probe,
        crafted=crafted,
        **known,
    )


def _server_knows_state(federation: Federation) -> bool:
    return federation.algorithm.sends_its_state and federation.channel.distortion().exact


def _caveats(federation: Federation, received: Received, state: Params) -> Iterator[str]:
    if under_prefix("optimizer", state):
        yield "The client's optimizer may have had state from earlier rounds, which is private."
    if received.client in federation.byzantine:
        yield "The client is a Byzantine one, and the attack takes it for an honest one."
    if under_prefix("algorithm", state) and not _server_knows_state(federation):
        yield LACKS_STATE
    if state and set(federation.local).intersection(federation.roles.trained):
        yield LACKS_WEIGHTS
