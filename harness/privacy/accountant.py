"""The local guarantee that a client's stages add up to, and only where it holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .distortion import Stage
from .epsilon import epsilon, renyi_epsilon
from .events import Clipping, GaussianNoising, PrivacyEvent, SampledGaussianSteps


@dataclass(frozen=True, eq=False)
class Guarantee:
    """A Gaussian mechanism that each client repeats.

    Attributes:
        unit: What it protects: an "example" or a "client".
        relation: How two neighbouring datasets differ in that unit.
        rates: For each client, the chance that a step takes a given unit.
        steps: For each client, the steps behind one message.
    """

    unit: str
    relation: str
    noise_multiplier: float
    rates: np.ndarray
    steps: np.ndarray

    def epsilon(self, messages_sent: np.ndarray, delta: float) -> float:
        """That of the most exposed client."""
        steps, most, exposed = self.steps * messages_sent, 0, []
        # A client with both a lower rate and fewer steps than another has spent less.
        for client in np.lexsort((-steps, -self.rates)):
            if steps[client] > most:
                most = int(steps[client])
                exposed.append((float(self.rates[client]), self.noise_multiplier, most, delta))
        worst = 0.0
        # The Rényi bound is quick, and rules most of the others out.
        for mechanism in sorted(exposed, key=lambda one: -renyi_epsilon(*one)):
            if renyi_epsilon(*mechanism) > worst:
                worst = max(worst, epsilon(*mechanism))
        return worst


class Accountant:
    """The privacy that the most exposed client has spent, against a server that reads its messages.

    That server knows who takes part, so sampling clients amplifies nothing.

    Args:
        stages: A client's rule, then the defences that act on its update.
        rates: See `Guarantee`; these and `steps` are those of the clients' training.
        delta: The delta that epsilon is stated for.
        bypass: What else a message holds of the client's data, which voids every guarantee.
        coupling: How an example shapes more than its own gradient, which voids those per example.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        rates: np.ndarray,
        steps: np.ndarray,
        delta: float,
        *,
        bypass: str = "",
        coupling: str = "",
    ) -> None:
        self._delta = delta
        events = [stage.privacy_event() for stage in stages]
        per_example = [e for e in events if isinstance(e, SampledGaussianSteps)]
        self.guarantee: Guarantee | None = None
        self._why_not = ""
        if not per_example and not any(isinstance(event, GaussianNoising) for event in events):
            if heirs := [type(stage).__name__ for stage in stages if stage.extends_a_mechanism()]:
                self._why_not = (
                    f"the accountant covers a mechanism itself, not {heirs[0]}, which extends it "
                    "and declares no privacy_event."
                )
            return
        if bypass:
            self._why_not = bypass
        elif per_example and not coupling:
            # The number of examples is sent and sets the steps, so it cannot differ.
            multiplier, steps = per_example[0].noise_multiplier, steps * per_example[0].per_step
            self.guarantee = Guarantee("example", "zero-out", multiplier, rates, steps)
        elif per_client := _client_multiplier(events):
            once = np.ones_like(steps)
            self.guarantee = Guarantee("client", "replace", per_client, once, once)
        elif per_example:
            self._why_not = coupling
        else:
            self._why_not = "noise bounds nothing unless a clip comes right before it."

    def spent(self, messages_sent: np.ndarray) -> dict[str, Any]:
        """The privacy entries of a round's row, from how many messages each client has sent."""
        if (guarantee := self.guarantee) is None:
            return {"epsilon": None} | ({"no_epsilon": self._why_not} if self._why_not else {})
        return {
            "epsilon": guarantee.epsilon(messages_sent, self._delta),
            "noise_multiplier": guarantee.noise_multiplier,
            "delta": self._delta,
            "privacy_unit": guarantee.unit,
            "privacy_relation": guarantee.relation,
        }


def _client_multiplier(events: Sequence[PrivacyEvent | None]) -> float | None:
    for first, second in itertools.pairwise(events):
        if isinstance(first, Clipping) and isinstance(second, GaussianNoising):
            # Other data can move a clipped update from one end of the ball to the other.
            return second.std / (2 * first.norm)
    return None
