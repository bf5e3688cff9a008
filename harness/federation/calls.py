"""What the server asks of a client, and gets back, on any engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from meta import Params

from ..channel.channel import Channel
from ..channel.messages import Broadcast, Files, decode
from ..core.errors import InputError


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

    def size(self) -> int:
        return sum(map(len, self.files.values()))

    def decoded(self, broadcast: Broadcast, channel: Channel) -> tuple[Params, Params, Params]:
        """The update, the extras and the changed statistics, if they pass the server's checks."""
        if self.error is not None:
            raise InputError(self.error)
        return decode(broadcast, channel, self.files)


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckedAnswer(Answer):
    """A finite update that a dense channel would hand over as it is, so it has no `files`."""

    update: Params
    payload_bytes: int

    def size(self) -> int:
        return self.payload_bytes

    def decoded(self, broadcast: Broadcast, channel: Channel) -> tuple[Params, Params, Params]:
        return self.update, {}, {}


Exchange = Callable[[Iterable[Call]], Iterator[Answer]]
"""Answers calls in their order, and reads no further ahead in them than it must."""
