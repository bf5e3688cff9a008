"""Turn a message that really arrived into an Observation, and keep its truth apart."""

from collections.abc import Iterator
from typing import Any

from meta import Params

from ..core.storage import with_prefix
from ..observation import Observation
from ..observation.received import Received
from .federation import Federation


def observe(federation: Federation, received: Received) -> tuple[Observation, Params]:
    """The attacker's view of a message, and what the scorer alone may see."""
    examples = federation.draw(received.client, received.round)
    truth, grants = examples.truth(), federation.config.capture.grants
    known: dict[str, Any] = {}
    if not federation.algorithm.only_trains:
        known = {"algorithm": federation.algorithm, "broadcast_extras": received.broadcast.extras}
        known |= {"round": received.round, "client": received.client}
    observation = received.observation(
        federation.new_model(),
        examples.description(),
        federation.training_in(received.round),
        loss_fn=federation.task.loss_fn,
        labels=truth["labels"] if "labels" in grants else None,
        statistics=received.statistics if "statistics" in grants else None,
        blueprint=federation.blueprint,
        caveats=tuple(_caveats(federation, received)),
        **known,
    )
    return observation, truth | with_prefix("public", federation.data.public_knowledge())


def _caveats(federation: Federation, received: Received) -> Iterator[str]:
    config = federation.config
    if received.statistics and "statistics" not in config.capture.grants:
        yield "The message also held BatchNorm statistics, which the attack was not given."
    if config.keep_optimizer_state and received.round > 1:
        yield "The client's optimizer may have had state from earlier rounds, which is private."
    if not federation.algorithm.only_trains and received.round > 1:
        yield "The client's algorithm may have had state from earlier rounds, which is private."
    if set(federation.local).intersection(federation.roles.trained):
        yield "The client also trained weights of its own. The attack has their initial values."
    if received.client in federation.byzantine:
        yield "The client is a Byzantine one, and the attack takes it for an honest one."
