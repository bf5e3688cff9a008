"""Cumulative epsilon from Opacus's Rényi accountant, only where its guarantee holds."""

import functools
import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .distortion import Stage
from .events import Clipping, GaussianNoising, PrivacyEvent, SampledGaussianSteps

_ORDERS = (1.01, 1.05, 1.1, 1.25, 1.5, 1.75, 2, 2.5, *range(3, 33), 48, 64, 128, 256, 512)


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
            multiplier = per_example[0].noise_multiplier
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
        steps = guarantee.steps * messages_sent
        epsilons = (
            epsilon(rate, guarantee.noise_multiplier, int(most), self._delta)
            for rate in np.unique(guarantee.rates[steps > 0]).tolist()
            for most in [steps[guarantee.rates == rate].max()]
        )
        return {
            "epsilon": max(epsilons, default=0.0),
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


def epsilon(rate: float, multiplier: float, steps: int, delta: float) -> float:
    from opacus.accountants.analysis import rdp  # Slow to import, and few runs need it.

    spent = steps * _divergences(rate, multiplier)
    with warnings.catch_warnings():
        # It warns when the best order is the first or the last. The bound holds all the same.
        warnings.simplefilter("ignore")
        found, _ = rdp.get_privacy_spent(orders=list(_ORDERS), rdp=spent, delta=delta)
    return max(float(found), 0.0)


@functools.lru_cache(maxsize=4096)
def _divergences(rate: float, multiplier: float) -> np.ndarray:
    from opacus.accountants.analysis import rdp

    return rdp.compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=list(_ORDERS))
