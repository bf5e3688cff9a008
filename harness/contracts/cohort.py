"""The contract of a `Cohort`."""

from ..channel.messages import Broadcast
from ..channel.payload import from_bytes
from ..engines.cohort import Cohort
from ..federation.calls import Answer, Call, Exchange
from ..federation.client import Client
from .promises import alike, promise, small_federation


def check_cohort(cohort: Cohort) -> None:
    """Check that an engine gives the answers of clients that run one by one, in the same order."""
    federation = small_federation(compressor="cast", error_feedback=True)
    client, broadcast = Client(federation), Broadcast(federation.initial_server_state().weights)
    state = client(Call("train", 3, 1, broadcast)).state
    calls = [Call("train", number, 2, broadcast) for number in (2, 0)]
    calls.append(Call("train", 3, 2, broadcast, state))
    answers: list[Answer] = []

    def server(exchange: Exchange) -> None:
        answers.extend(exchange(iter(calls)))

    cohort.serve(federation, server)
    promise(len(answers) == len(calls), "It must give one answer to each call.")
    for found, expected in zip(answers, map(client, calls), strict=True):
        promise(found.error is None, f"A client failed: {found.error}")
        sent, due = (from_bytes(answer.files["update"])[0] for answer in (found, expected))
        promise(
            found.examples == expected.examples and alike(sent, due, 1e-4),
            "Each answer must be that of its call's client, in the order of the calls.",
        )
        promise(found.state is not None, "It must hand each client's state back.")
