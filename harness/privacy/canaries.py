"""Rounds of an aggregator in which canary clients send random directions.

After Andrew et al., "One-shot Empirical Privacy Estimation for Federated Learning", 2023.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from meta import Params

from ..aggregation.aggregator import Aggregator, Reply, ServerState
from ..core.errors import InputError, RunError
from ..core.randomness import borrowed_global_generators, derive_seed, numpy_stream
from ..core.registry import SettingError

_MOST_TENSORS, _FEWEST_ENTRIES, _ENTRIES = 16, 4096, 32_768
_EXAMPLES = 10


@dataclass(frozen=True)
class Canaries:
    """Clients that all send one direction, of length `norm`, and claim `weight` times the
    examples of the others."""

    count: int
    norm: float
    weight: int = 1


@dataclass(frozen=True, eq=False)
class Trial:
    """Each array is [rounds, tensors, entries].

    Attributes:
        directions: What the canaries sent, as signs.
        steps: What the server took off each weight.
        control: The same, where the canaries left that weight alone.
    """

    directions: np.ndarray
    steps: np.ndarray
    control: np.ndarray


class CanaryRounds:
    """Plays rounds on a model with the tensor names of `weights`, and of a fixed size.

    So a large model costs no more, and a tiny one has entries enough to show its noise.
    """

    def __init__(
        self,
        aggregator: Aggregator,
        weights: Mapping[str, Tensor],
        clients: int,
        clients_per_round: int,
    ) -> None:
        self.names = list(weights)
        del self.names[_MOST_TENSORS // 2 : -_MOST_TENSORS // 2]
        self._size = max(_FEWEST_ENTRIES, _ENTRIES // len(self.names) // 64 * 64)
        self._shapes = {
            name: (-1, 64, *[1] * (weights[name].ndim - 2)) if weights[name].ndim > 1 else (-1,)
            for name in self.names
        }
        self._aggregator, self._clients, self._per_round = aggregator, clients, clients_per_round
        self.picked: list[int] = []
        """How many clients took part in each round so far."""
        # A strategy that samples for itself, or waits for more nodes, is shown all the clients.
        self._offered = self._room = clients
        with suppress(SettingError), borrowed_global_generators(0):
            server = self._fresh(clients_per_round)
            self._room = clients_per_round
            if len(aggregator.weights_to_send(server, range(self._room))) == self._room:
                self._offered = clients_per_round

    @property
    def entries(self) -> int:
        """How many a canary's direction spreads over."""
        return len(self.names) * self._size // 2

    def trial(self, canaries: Canaries, rounds: Sequence[int], seed: int) -> Trial:
        """Two runs, with the canaries in the even entries and in the odd, each the other's control.

        They start from equal states and seeds, so noise that follows from those is equal in both.
        """
        shape = len(rounds), len(self.names), self._size
        directions = numpy_stream(seed, "canaries").choice([-1.0, 1.0], shape)
        is_even = np.arange(self._size) % 2 == 0
        even, odd = (
            self._steps(canaries, directions * half, rounds, seed) for half in (is_even, ~is_even)
        )
        return Trial(directions, np.where(is_even, even, odd), np.where(is_even, odd, even))

    def _fresh(self, clients_per_round: int) -> ServerState:
        weights = self._as_weights(np.zeros((len(self.names), self._size)))
        server = ServerState(1, self._clients, weights)
        return replace(server, memory=self._aggregator.initial_memory(server, clients_per_round))

    def _steps(
        self, canaries: Canaries, directions: np.ndarray, rounds: Sequence[int], seed: int
    ) -> np.ndarray:
        with borrowed_global_generators(derive_seed(seed, "start")):
            server = self._fresh(self._room)
        history = [self._as_rows(server.weights)]
        for server_round, direction in zip(rounds, directions, strict=True):
            try:
                with borrowed_global_generators(derive_seed(seed, "round", server_round)):
                    server = self._round(replace(server, round=server_round), canaries, direction)
                history.append(self._as_rows(server.weights))
            except (InputError, RunError):
                raise
            except Exception as error:
                raise RunError(
                    f"The aggregator failed on the canaries' model, whose tensors are resized: "
                    f"{error!r}. It must be unused, and take tensors of any size."
                ) from error
            if not np.isfinite(history[-1]).all():
                raise RunError("The aggregator gave weights that are not finite.")
            server = replace(server, weights=self._as_weights(history[-1]))
        return -np.diff(history, axis=0)

    def _round(self, server: ServerState, canaries: Canaries, direction: np.ndarray) -> ServerState:
        aggregator = self._aggregator
        chosen = sorted(aggregator.weights_to_send(server, range(self._offered)))
        self.picked.append(len(chosen))
        if not canaries.count <= len(chosen) <= 2 * self._per_round + 10:
            raise self.other_sample(len(chosen))
        update = direction * canaries.norm / math.sqrt(self.entries)
        forth, back = self._as_weights(update), self._as_weights(-update)
        # Not zero, since some clipping divides by the norm.
        idle = self._as_weights(np.full_like(update, 1e-6 * np.abs(update).max()))
        # Pairs that cancel make half of the updates long, which holds an adaptive clip steady.
        pairs = max(len(chosen) // 2 - canaries.count, 0) // 2
        long = [forth] * canaries.count + [forth, back] * pairs
        total = aggregator.start(server)
        for place, client in enumerate(chosen):
            examples = _EXAMPLES * (canaries.weight if place < canaries.count else 1)
            sent = long[place] if place < len(long) else idle
            total = aggregator.add(total, Reply(client, examples, sent))
        return aggregator.finish(total, server)

    def other_sample(self, picked: float) -> SettingError:
        return SettingError(
            "clients_per_round",
            f"the strategy picks {picked:.0f} of {self._clients} clients, not {self._per_round}.",
        )

    def _as_weights(self, rows: np.ndarray) -> Params:
        tensors = torch.tensor(rows, dtype=torch.float32)
        return {n: t.reshape(self._shapes[n]) for n, t in zip(self.names, tensors, strict=True)}

    def _as_rows(self, weights: Params) -> np.ndarray:
        rows = [weights[name].detach().cpu().reshape(self._size).double() for name in self.names]
        return torch.stack(rows).numpy()
