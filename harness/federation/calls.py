"""What the server asks of a client, and gets back, on any engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..channel.messages import Broadcast, Files


@dataclass(frozen=True, eq=False)
class Call:
    """A client's turn to "train", to "score" the model on its own data, or to "personalise" it.

    Attributes:
        state: What the client kept from its last round. It rests in the run's checkpoint between
            calls, so that it never outgrows memory and a resume restores it on any engine. It is
            the simulator's own traffic: not counted as sent, and seen by no aggregator or attack.
    """

    kind: Literal["train", "score", "personalise"]
    client: int
    round: int
    broadcast: Broadcast
    state: bytes | None = None


@dataclass(frozen=True, eq=False)
class Answer:
    """`files` and `examples` are the client's message. With an `error`, it raised instead."""

    files: Files = field(default_factory=dict)
    examples: int = 0
    state: bytes | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None


Exchange = Callable[[Iterable[Call]], Iterator[Answer]]
"""Answers calls in their order, and reads no further ahead in them than it must."""
