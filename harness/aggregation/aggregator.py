"""The seam for the server's side of a round."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from meta import Params

from ..core.registry import Component, Registry
from ..core.trees import pack, unpack
from ..training.local import LocalTraining


@dataclass(frozen=True, eq=False)
class ServerState:
    """What the server holds during a round. Its tensors are on the CPU.

    Attributes:
        round: Counted from 1.
        clients: How many the federation has, whether or not they take part in this round.
        weights: The trained weights that clients share.
        extras: What the client algorithm has the server send beside them.
        memory: The aggregator's own, such as a momentum. It is stored after each round, so it is
            made of tensors, arrays, numbers, dicts, lists and tuples.
        training: What the clients do in this round.
    """

    round: int
    clients: int
    weights: Params
    extras: Params = field(default_factory=dict)
    memory: Any = None
    training: LocalTraining = field(default_factory=LocalTraining)


@dataclass(frozen=True, eq=False)
class Reply:
    """A client's message, once it is decompressed and has passed the server's checks.

    Attributes:
        client: Its number.
        examples: How many it trained on.
        update: The weights that it was sent, less its final weights.
        extras: What its algorithm sent beside that.
    """

    client: int
    examples: float
    update: Params
    extras: Params = field(default_factory=dict)


class Aggregator(Component):
    """The base class for how the server combines a round's replies into new weights.

    A subclass writes `start`, `add` and `finish`, and is registered in `AGGREGATORS`. Replies
    arrive one at a time, in the order of their clients, and each has an `update`, its `examples`
    and any `extras`. Only the running total is held, so an aggregator that needs every reply keeps
    a list of them in that total. What must last between rounds goes in `server.memory`, which is
    stored for a resume.

    The built-in `mean` holds one running sum. The other built-in aggregators are Flower's classes,
    which hold every reply of a round as float64 weights. A run whose replies would pass the memory
    limit is refused before it starts.
    """

    takes_only_the_mean: ClassVar[bool] = False
    """Whether one reply that holds the mean update would do as well, as central privacy needs.
    A subclass that overrides `add` or `weights_to_send` does not inherit this."""
    needs_replies: ClassVar[bool] = True
    """If so, a round without any is skipped."""

    @abstractmethod
    def start(self, server: ServerState) -> Any:
        """The total of no replies."""

    @abstractmethod
    def add(self, total: Any, reply: Reply) -> Any:
        """The total with one more reply. It may change `total`, but not `reply`."""

    @abstractmethod
    def finish(self, total: Any, server: ServerState) -> ServerState:
        """`server` after at least one reply, as `dataclasses.replace(server, weights=...)`."""

    def initial_memory(self, server: ServerState, clients_per_round: int) -> Any:
        """The memory before round 1. Raise here for a federation that this cannot serve."""
        return None

    def weights_to_send(self, server: ServerState, clients: Sequence[int]) -> dict[int, Params]:
        """What each of a round's clients starts from. One that is left out takes no part."""
        return dict.fromkeys(clients, server.weights)

    def caveats(self, replies: int) -> list[str]:
        """Sentences on where a round with so many replies falls short of what the name promises."""
        return []

    def facts(self, server: ServerState) -> dict[str, Any]:
        """JSON values for the line of the round that led to `server`."""
        return {}

    def client_training(self, training: LocalTraining) -> LocalTraining:
        """`training`, with whatever this aggregator asks of its clients."""
        return training

    def save_memory(self, memory: Any) -> tuple[Params, list[str]]:
        """`memory` as named tensors, and the names of any parts that cannot be stored."""
        try:
            return pack(memory), []
        except TypeError:
            return {}, ["memory"]

    def load_memory(self, initial: Any, tensors: Params) -> Any:
        """The memory that `save_memory` stored as `tensors`. `initial` is that before round 1."""
        return unpack(tensors)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = vars(cls).keys()
        if own & {"add", "weights_to_send"} and "takes_only_the_mean" not in own:
            cls.takes_only_the_mean = False


AGGREGATORS: Registry[Aggregator] = Registry(
    "aggregator", Aggregator, built_in="harness.flower.strategies"
)
"""The aggregators, by the names that the settings `aggregator` and `strategy` take."""
