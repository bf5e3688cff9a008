"""Save what a round's captured clients send, each by itself or summed, and its truth apart."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from meta import Params

from ..channel.messages import Broadcast
from ..core.errors import InputError, RunError
from ..core.randomness import borrowed_global_generators, derive_seed
from ..core.storage import with_prefix
from ..modalities.examples import Examples
from ..observation import Observation
from ..observation.received import Received
from ..observation.sums import RunningSum
from .candidates import membership_trial
from .capture import observe
from .capture_plan import Variant, fewest_clients, planned
from .client import Client, without_carry_over
from .federation import Federation
from .side_messages import crafted_broadcast, probe_examples, side_message

Record = Callable[[str, Observation, Params], None]
"""Stores an Observation and its truth under a name."""


@dataclass(eq=False)
class _Sum:
    total: RunningSum[Observation]
    examples: dict[int, Examples]


class Capturer:
    """One round's captures. Side messages are made here, in the server's process, on any engine."""

    def __init__(self, federation: Federation, server_round: int, record: Record) -> None:
        self._federation = federation
        self._round = server_round
        self._record = record
        self._plan = planned(federation, server_round)
        self._sums: dict[Variant, _Sum] = {}
        self._last_crafted: dict[Variant, tuple[Broadcast, Broadcast]] = {}

    def add(self, received: Received, state: bytes | None) -> None:
        """A message that arrived, and the state that its client held before the round."""
        config, client = self._federation.config, received.client
        for variant in (variant for variant, makers in self._plan.items() if client in makers):
            seed = derive_seed(config.seed, f"side message{variant.suffix}", self._round, client)
            # A user's model may draw from these, and real clients must find them as they were.
            with borrowed_global_generators(seed):
                made = self._made(variant, received, state, seed)
            if made is None:
                continue
            observation, examples = made
            if config.capture.sum:
                self._add_to_sum(variant, client, observation, examples)
            else:
                self._save(f"client-{client:04}", variant, observation, {client: examples})

    def finish(self) -> None:
        """Save the sums."""
        capture = self._federation.config.capture
        for variant in self._plan if capture.sum else ():
            found = self._sums.pop(variant, None)
            if found and len(found.examples) >= fewest_clients(capture):
                self._save("sum", variant, found.total.result(), found.examples)
            else:
                self._warn("sum", variant, "fewer than two of its clients sent a good message.")

    def _made(
        self, variant: Variant, received: Received, state: bytes | None, seed: int
    ) -> tuple[Observation, Examples] | None:
        federation, client = self._federation, received.client
        if variant.probe is None:
            examples = federation.draw(client, self._round)
        else:
            examples = probe_examples(federation, client, self._round, variant.probe)
            # Old gradients of other examples would drown a small probe, and make it look private.
            state = without_carry_over(state)
            channel = received.channel.model_copy(update={"error_feedback": False})
            received = replace(received, channel=channel)
        if variant.is_side_message:
            try:
                if variant.crafted:
                    crafted = self._crafted(variant, received.broadcast)
                    received = replace(received, broadcast=crafted)
                received = side_message(self._client, received, examples, state, seed)
            except InputError as error:
                self._warn(f"client-{client:04}", variant, str(error))
                return None
        marks = {"probe": variant.is_side_message, "crafted": variant.crafted}
        return observe(federation, received, examples, state, **marks), examples

    @cached_property
    def _client(self) -> Client:
        return Client(self._federation)

    def _crafted(self, variant: Variant, honest: Broadcast) -> Broadcast:
        """Made once for all of the variant's clients, unless each is sent weights of its own."""
        if variant not in self._last_crafted or self._last_crafted[variant][0] is not honest:
            count = max(variant.count(self._federation, client) for client in self._plan[variant])
            crafted = crafted_broadcast(self._federation, honest, self._round, count)
            self._last_crafted[variant] = honest, crafted
        return self._last_crafted[variant][1]

    def _add_to_sum(
        self, variant: Variant, client: int, observation: Observation, examples: Examples
    ) -> None:
        if variant not in self._sums:
            self._sums[variant] = _Sum(RunningSum(observation, len(examples)), {})
        else:
            try:
                self._sums[variant].total.add(observation, len(examples))
            except InputError as error:
                raise RunError(
                    f"capture.sum: round {self._round}'s messages cannot be summed. {error}"
                ) from None
        self._sums[variant].examples[client] = examples

    def _save(
        self, sender: str, variant: Variant, observation: Observation, held: dict[int, Examples]
    ) -> None:
        first, *others = held.values()
        examples = first.joined([first, *others]) if others else first
        truth = examples.truth() | with_prefix("public", self._public)
        if not variant.crafted:
            truth |= membership_trial(self._federation, list(held), examples, self._round)
        self._record(self._name(sender, variant), observation, truth)

    @cached_property
    def _public(self) -> Params:
        return self._federation.data.public_knowledge()

    def _name(self, sender: str, variant: Variant) -> str:
        return f"round-{self._round:04}-{sender}{variant.suffix}"

    def _warn(self, sender: str, variant: Variant, why: str) -> None:
        warnings.warn(f"{self._name(sender, variant)} is left out: {why}", stacklevel=1)
