"""Who takes part in each round. It follows from the settings and the seed, so it is known ahead."""

import numpy as np

from ..core.randomness import numpy_stream
from ..core.registry import SettingError
from .config import FederationConfig


class Participation:
    """Samples among the `active` clients, which are those that hold labelled examples.

    Attributes:
        per_round: How many are sampled. Under central privacy, how many on average.
    """

    def __init__(self, config: FederationConfig, active: np.ndarray) -> None:
        self._config = config
        self._active = active
        self.per_round = config.clients_per_round or len(active)
        if not 0 < self.per_round <= len(active):
            raise SettingError(
                "clients_per_round", f"only {len(active)} clients hold labelled examples."
            )
        for server_round in config.capture.rounds:
            if len(captured := self.captured(server_round)) < 2 and config.capture.sum:
                raise SettingError(
                    "capture.sum",
                    f"a sum needs at least 2 clients, and round {server_round} gives it "
                    f"{len(captured)}.",
                )

    @property
    def rate(self) -> float:
        return self.per_round / len(self._active)

    def sampled(self, server_round: int) -> np.ndarray:
        """In order. Central privacy's accountant needs each client to be drawn by itself."""
        rng = numpy_stream(self._config.seed, "sampling", server_round)
        if self._config.privacy is not None:
            return self._active[rng.random(len(self._active)) < self.rate]
        return np.sort(rng.choice(self._active, self.per_round, replace=False))

    def present(self, server_round: int) -> list[int]:
        """The sampled clients that do not drop out."""
        sampled = self.sampled(server_round)
        draws = numpy_stream(self._config.seed, "drop-outs", server_round).random(len(sampled))
        return sampled[draws >= self._config.client_dropout].tolist()

    def messages(self) -> np.ndarray:
        """How many each client will have sent when the run ends."""
        counts = np.zeros(self._config.clients, dtype=np.int64)
        if self.rate == 1 and not self._config.client_dropout:
            counts[self._active] = self._config.rounds
            return counts
        for server_round in range(1, self._config.rounds + 1):
            counts[self.present(server_round)] += 1
        return counts

    def captured(self, server_round: int) -> list[int]:
        """The clients whose messages of that round are saved."""
        capture = self._config.capture
        if server_round not in capture.rounds:
            return []
        present = self.present(server_round)
        if capture.takes_whole_round:
            return present
        if capture.clients is None:
            if capture.count > len(present):
                raise SettingError(
                    "capture.count", f"round {server_round} has only {len(present)} clients."
                )
            return present[: capture.count]
        if absent := set(capture.clients) - set(present):
            raise SettingError(
                "capture.clients",
                f"client {min(absent)} takes no part in round {server_round}. "
                f"These do: {', '.join(map(str, present[:20])) or 'none'}.",
            )
        return sorted(set(capture.clients))
