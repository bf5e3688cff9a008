"""Set a claimed central epsilon beside the one that canary clients measure."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from ..aggregation.aggregator import AGGREGATORS
from ..core.randomness import derive_seed
from ..core.registry import Component, SettingError
from ..flower.aggregator import from_object
from ..flower.quiet import logging_only
from .canaries import Canaries, CanaryRounds, Trial
from .central import PrivateMean
from .epsilon import epsilon as accounted
from .epsilon import noise_for, renyi_epsilon
from .signal import CONFIDENCE, Signal, repeats_noise, responses, share_noise, without_noise

_ROUNDS = 4
_FEWEST_REPEATS, _MOST_REPEATS, _MOST_REPLIES = 4, 32, 10_000
_PRECISION = 0.04
_FAULT_ABOVE, _UNDECIDED_ABOVE = 1.05, 1.5
"""In units of the claim: for the interval's lower end, and for its upper."""


@dataclass(frozen=True)
class EpsilonCheck:
    """The result of `check_epsilon`. It is an estimate, not a bound.

    Attributes:
        claimed: The epsilon that was claimed, at `delta`.
        estimated: The epsilon that the canaries measured. It is infinite, or null in JSON, where
            nothing limits it, as without clipping or without noise.
        interval: Its 99% interval.
        consistent: False if the whole interval is more than 5% above the claim. None if the check
            cannot tell, because the interval reaches past 1.5 times the claim or the canaries left
            no trace. Otherwise True.
        faults: A sentence on each thing that is wrong.
        caveats: Sentences on what else limits the estimate.
        summary: The result in one sentence.
    """

    claimed: float
    estimated: float
    interval: tuple[float, float]
    delta: float
    consistent: bool | None
    faults: tuple[str, ...]
    caveats: tuple[str, ...]
    summary: str


def check_epsilon(
    aggregator: Any,
    *,
    epsilon: float,
    clip: float,
    rounds: int,
    clients: int,
    clients_per_round: int | None = None,
    delta: float = 1e-5,
    weights: Mapping[str, Tensor] | None = None,
    seed: int = 0,
) -> EpsilonCheck:
    """Test a claimed central epsilon against what an aggregator's code really does.

    Made-up *canary* clients send random directions to the aggregator, and the check measures how
    far they stand out of the noise in the new weights (after Andrew et al., 2023). That gives the
    noise multiplier, which the accountant turns into an epsilon. The result is an estimate: it can
    refute a claim, but cannot prove one. None of the aggregator's settings is read, and it is left
    as it was.

    `metamonkey audit` runs this check on a run that has `privacy`, and keeps the result in
    `epsilon.json` until you pass `--overwrite`. It rebuilds the aggregator from the run's settings
    with the code that is installed now, so it needs no data and changes neither the model nor its
    epsilon. A run's folder does not hold a strategy object, so call this function for one.

    It names these faults:

    - *Clipping is missing* if an update of 1,000 times the clip moves the weights further than one
      of 10 times.
    - *Clipping is too loose* if one of 10 times moves them further than one as long as the clip, as
      when each tensor is clipped by itself.
    - *The noise is too small* if the canaries stand out further than the claim allows.
    - *Noise is missing* if some tensor has none.
    - *The noise repeats* if one round's gives away another's, as when a generator is seeded alike
      in each.
    - *Later rounds give more away* if the noise shrinks, or is added after a server optimizer.
      Flower's wrappers add it there, so they are not sound around `FedAvgM` or `FedAdam`.

    It has these limits:

    - It assumes that each client is sampled independently and in secret, and that the noise is
      Gaussian. Flower's strategies draw a fixed number of clients, for which that accounting is
      only an approximation.
    - It holds an adaptive clip steady, so it tests neither the noisy count nor whether the noise
      follows a moving clip. The estimate is then too low by the count's share of the epsilon, which
      is large when rounds have few clients.
    - Where clients are weighted by their examples, as in Flower's `FedAvg`, a large client has a
      larger epsilon than the estimate. A caveat says so.
    - If a strategy adds the same noise in every run, the estimate holds only while its seed is
      secret. A caveat says so.
    - Canaries do not run your `ClientApp`. Flower's client-side wrappers are refused, and a
      strategy that leaves clipping to its clients is reported as missing it.
    - It plays at most four rounds, spread from the first to the last, on the first and last eight
      tensors. Each is resized to a few thousand entries, so a model's size costs nothing.
    - Noise from a global or seeded generator cancels between paired trials, which makes the
      interval narrow. With other noise, a few clients a round may be too few to tell.

    Args:
        aggregator: An `Aggregator`, or a strategy of Flower's Message API that has not run yet and
            has no `ChannelStrategy` around it.
        epsilon: The claim, for adding or removing one client.
        clip: The norm that it claims to clip to, in the first round.
        rounds: How many rounds the claim covers.
        clients: How many clients there are.
        clients_per_round: How many are sampled, by default all. The time grows with this number,
            and more than 20,000 are refused.
        delta: The delta of the claim.
        weights: The model's state dict, if the aggregator treats tensors by their names.
        seed: For the canaries, and for noise that comes from a global generator.

    Returns:
        The estimate, whether it is `consistent` with the claim, any `faults`, and a `summary`.
    """
    claim = _Claim(
        epsilon=epsilon,
        delta=delta,
        clip=clip,
        rounds=rounds,
        clients=clients,
        clients_per_round=clients if clients_per_round is None else clients_per_round,
        seed=seed,
    )
    aggregator = from_object(aggregator) or AGGREGATORS.resolve(aggregator)
    with logging_only(logging.ERROR):  # The wrappers log a line for each reply.
        stage = CanaryRounds(aggregator, _floats(weights), claim.clients, claim.clients_per_round)
        found = _measure(claim, stage)
    # Its seed is the run's, which the run's own guarantee already takes for a secret.
    is_own = isinstance(aggregator, PrivateMean)
    return _verdict(claim, replace(found, has_fixed_seed=False) if is_own else found)


class _Claim(Component):
    epsilon: PositiveFloat
    delta: Annotated[float, Field(gt=0, lt=1)]
    clip: Annotated[float, Field(ge=1e-12, le=1e12)]
    rounds: PositiveInt
    clients: Annotated[int, Field(gt=0, le=10_000_000)]
    clients_per_round: Annotated[int, Field(gt=0, le=20_000)]
    seed: NonNegativeInt

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.clients_per_round > self.clients:
            raise SettingError("clients_per_round", f"there are only {self.clients} clients.")
        return self

    def epsilon_at(self, signal: float) -> float:
        rate = self.clients_per_round / self.clients
        return accounted(rate, 1 / signal, self.rounds, self.delta) if signal > 1e-6 else 0.0

    def multiplier(self, *, roughly: bool = False) -> float:
        """The noise that it needs."""
        rate, spent = self.clients_per_round / self.clients, renyi_epsilon if roughly else accounted
        found = noise_for(self.epsilon, lambda noise: spent(rate, noise, self.rounds, self.delta))
        if found is None and not roughly:
            raise SettingError("epsilon", f"no noise reaches {self.epsilon:g} at this delta.")
        return found or math.inf


@dataclass(frozen=True)
class _Findings:
    """Signals of one canary. All but `overall` are within the first round.

    Attributes:
        overall: The strongest, with what later rounds give away.
        short: Of an update as long as the clip.
        long: Of one ten times as long.
        huge: Of one a thousand times as long.
        heavy: Of a long one from a client with ten times the examples.
        noiseless: The tensors that had no noise.
        has_fixed_seed: Whether the noise stayed the same when the global generators did not.
    """

    overall: Signal
    short: Signal
    long: Signal
    huge: Signal
    heavy: Signal
    noiseless: list[str]
    repeats_noise: bool
    has_fixed_seed: bool

    @property
    def is_unclipped(self) -> bool:
        return self.huge.exceeds(Signal.strongest(self.short, self.long), 2)

    @property
    def is_unbounded(self) -> bool:
        return self.is_unclipped or self.repeats_noise or bool(self.noiseless)

    @property
    def weighs_examples(self) -> bool:
        return self.heavy.exceeds(self.long, 1.2)


def _measure(claim: _Claim, stage: CanaryRounds) -> _Findings:
    rounds = sorted({round(r) for r in np.linspace(1, claim.rounds, _ROUNDS).tolist()})
    # As many as move an entry by a quarter of its noise. More would leave Adam's linear range.
    count = claim.multiplier(roughly=True) * math.sqrt(stage.entries) / 4
    count = max(int(min(count, claim.clients_per_round // 2)), 1)
    probes = [
        (Canaries(count, 10 * claim.clip), rounds),
        (Canaries(count, claim.clip), [1]),
        (Canaries(1, 1000 * claim.clip), [1]),
        (Canaries(count, 10 * claim.clip, weight=10), [1]),
    ]
    repeats: list[list[np.ndarray]] = []
    trials: list[Trial] = []
    while True:
        earlier = trials
        seed = derive_seed(claim.seed, "check", len(repeats))
        trials = [stage.trial(canaries, played, seed) for canaries, played in probes]
        repeats.append([responses(t) / c.count for t, (c, _) in zip(trials, probes, strict=True)])
        if len(repeats) < _FEWEST_REPEATS:
            continue
        long, short, huge, heavy = map(np.array, zip(*repeats, strict=True))
        # Only the first round's signal is whole under Adam, and only the mean sees a schedule.
        first, mean = Signal.of(long[:, :, 0]), Signal.of(long / math.sqrt(len(rounds)))
        found = _Findings(
            overall=Signal.strongest(first, mean, Signal.of(short)),
            short=Signal.of(short),
            long=Signal.of(long[:, 0, 0]),
            huge=Signal.of(huge),
            heavy=Signal.of(heavy),
            noiseless=np.array(stage.names)[without_noise(trials[0])].tolist(),
            repeats_noise=repeats_noise(trials[0]),
            has_fixed_seed=share_noise(earlier[0], trials[0]),
        )
        is_precise = found.overall.high - found.overall.low <= 2 * _PRECISION * found.overall.value
        is_spent = len(repeats) == _MOST_REPEATS or sum(stage.picked) > _MOST_REPLIES
        if found.is_unbounded or is_precise or is_spent:
            break
    picked = np.array(stage.picked)
    if abs(picked.mean() - claim.clients_per_round) > 3 * picked.std():
        raise stage.other_sample(picked.mean())
    return found


def _verdict(claim: _Claim, found: _Findings) -> EpsilonCheck:
    signals = found.overall.value, found.overall.low, found.overall.high
    value, low, high = (math.inf if found.is_unbounded else claim.epsilon_at(s) for s in signals)
    claimed = f"the claimed {claim.epsilon:.3g}"
    estimate = (
        f"Canary clients estimate an epsilon of {value:.3g} "
        f"({CONFIDENCE:.0%} interval {low:.3g} to {high:.3g})"
    )
    faults, caveats = [], []
    consistent: bool | None = None
    if low > _FAULT_ABOVE * claim.epsilon:
        consistent, named = False, _faults(claim, found)
        faults = list(named.values())
        if found.is_unbounded:
            estimate = "Canary clients find no limit to epsilon"
        summary = f"{estimate}, against {claimed}: {', and '.join(named)}."
    elif high > _UNDECIDED_ABOVE * claim.epsilon:
        summary = (
            f"Canary clients cannot tell whether {claimed} holds, since {claim.clients_per_round} "
            f"clients a round are too few to stand out of noise that no seed repeats: epsilon may "
            f"be from {low:.3g} to {high:.3g}."
        )
    elif not found.overall.low:
        summary = (
            f"Canary clients cannot tell whether {claimed} holds, since they left no trace in the "
            "weights: the aggregator may discard them, as a median does, or drown them in noise."
        )
    else:
        consistent = True
        proviso = " if all clients hold equally many examples" if found.weighs_examples else ""
        summary = (
            f"{estimate}, which is consistent with {claimed}{proviso}; this is an estimate, not a "
            "bound."
        )
        if high < 0.9 * claim.epsilon:
            caveats.append(
                "The estimate is below the claim. Either there is more noise than it needs, or "
                "some is spent where canaries do not look, as on the count behind an adaptive clip."
            )
    if found.has_fixed_seed and not found.is_unbounded:
        caveats.append(
            "The noise is the same in every run, so no epsilon holds against anyone who knows the "
            "seed that the aggregator draws it from."
        )
    if found.weighs_examples:
        caveats.append(
            "Clients count by their examples, so one with more than the average has a larger "
            "epsilon than this."
        )
    return EpsilonCheck(
        claim.epsilon, value, (low, high), claim.delta, consistent, (*faults,), (*caveats,), summary
    )


def _faults(claim: _Claim, found: _Findings) -> dict[str, str]:
    """Each one's name and its sentence."""
    faults = {}
    if found.is_unclipped:
        faults["clipping is missing"] = (
            "Clipping is missing: an update of 1,000 times the clip moved the weights further than "
            "one of 10 times, so the server does not bound what a client can change."
        )
    elif found.short.low and found.long.exceeds(found.short, 1.25):
        faults["clipping is too loose"] = (
            f"Clipping is too loose: about {found.long.value / found.short.value:.2g} times the "
            "clip gets through, as when each tensor is clipped by itself."
        )
    within_clip = found.short if faults else Signal.strongest(found.short, found.long)
    if found.noiseless:
        missing = f"Noise is missing: there is none on {', '.join(found.noiseless)}."
        return faults | {"noise is missing": missing}
    if found.repeats_noise:
        faults["the noise repeats"] = (
            "The noise repeats from round to round, so the difference of two rounds has none."
        )
    elif not found.is_unclipped and found.overall.exceeds(
        Signal.strongest(found.short, found.long), 1.05
    ):
        faults["later rounds give more away"] = (
            "Later rounds give more away than the first: the noise shrinks, or it is added after a "
            "server optimizer that remembers updates."
        )
    needed = claim.multiplier()
    if not faults or within_clip.low * needed > _FAULT_ABOVE:
        signal = within_clip if faults else found.overall
        faults["the noise is too small"] = (
            f"The noise is too small: its multiplier measures {1 / signal.value:.3g}, and the "
            f"claim needs {needed:.3g}, which is {needed * signal.value:.1f} times as much."
        )
    return faults


def _floats(weights: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
    if weights is None:
        layer = {"weight": torch.empty(1, 1), "bias": torch.empty(1)}
        return {f"{n}.{name}": tensor for n in range(2) for name, tensor in layer.items()}
    tensors = weights.items() if isinstance(weights, Mapping) else ()
    floats = {name: t for name, t in tensors if isinstance(t, Tensor) and t.is_floating_point()}
    if not floats:
        raise SettingError("weights", "give a state dict with a floating-point tensor in it.")
    return floats
