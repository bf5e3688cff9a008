"""The contract of a `ClientAlgorithm`."""

from typing import Any

from ..algorithms.algorithm import ALGORITHMS, ClientAlgorithm
from ..channel.messages import Broadcast, joined
from ..federation.calls import Call
from ..federation.capture import observe
from ..federation.client import Client
from ..observation.received import Received
from .aggregator import check_aggregator
from .promises import (
    alike,
    check_settings,
    copied,
    depends_on,
    promise,
    small_federation,
    true_guess,
)


def check_algorithm(algorithm: ClientAlgorithm, **settings: Any) -> None:
    """Check that a client's round depends only on its arguments, and that an attack can replay it.

    `settings` change the small federation of digits that it is tried in, such as its `model`.
    """
    check_settings(ALGORITHMS, algorithm)
    federation = small_federation(strategy=algorithm, **settings)
    server = federation.initial_server_state()
    broadcast = Broadcast(server.weights, server.extras)
    given = copied(joined(server.weights, server.extras))

    client = Client(federation)
    first = client(Call("train", 0, 1, broadcast))
    promise(first.error is None, f"A client's round must not fail: {first.error}")
    promise(
        alike(joined(server.weights, server.extras), given), "It must not change the broadcast."
    )
    second = client(Call("train", 0, 2, broadcast, first.state))
    promise(second.error is None, f"A client's second round must not fail: {second.error}")
    client(Call("train", 1, 2, broadcast))
    again = client(Call("train", 0, 2, broadcast, first.state))
    promise(
        (again.files, again.state) == (second.files, second.state),
        "It must keep all that it remembers in its state, and draw from context.generator.",
    )

    received = Received(
        1, 0, first.examples, first.files["update"], {}, broadcast, federation.channel
    )
    seen = observe(federation, received, federation.draw(0, 1))
    guess, inputs = true_guess(federation)
    replayed = seen.replay(guess)
    promise(
        depends_on(replayed, inputs),
        "Its message must be differentiable by its examples, or no attack can test it.",
    )
    if not seen.caveats and not algorithm.distortion().noise:
        promise(
            alike(replayed, joined(seen.update, seen.extras), 1e-5),
            "A replay on the true examples must give its first message. If it draws random "
            "numbers, declare their noise in distortion().",
        )
    check_aggregator(federation.aggregator, extras=server.extras, weights=server.weights)
