"""A federation's two guarantees: the local one against the server, and the central one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..channel.defences import TRAINING_STAGES
from ..core.registry import SettingError
from ..privacy.accountant import Accountant
from ..privacy.central import PrivateMean
from ..privacy.epsilon import epsilon, noise_for
from ..privacy.events import PostProcessing
from ..training.local import LocalTraining
from .config import FederationConfig
from .participation import Participation


class Guarantees:
    """Puts to the accountants what the components declare, and meets any target epsilon.

    Args:
        counts: How many examples each client has to train on.
        statistics_travel: Whether messages hold running statistics.
        coupling: How the data or the model lets one example shape others' gradients, if it does.

    Attributes:
        config: With DP-SGD's noise in place of its target.
        aggregator: Behind the clipping and the noise of `privacy`, if that is set.
    """

    def __init__(
        self,
        config: FederationConfig,
        participation: Participation,
        counts: np.ndarray,
        *,
        statistics_travel: bool,
        coupling: str,
    ) -> None:
        self.config = config
        self._participation = participation
        self._counts = counts
        self._coupling = coupling or _coupling(config)
        self._bypass = ""
        if statistics_travel:
            self._bypass = (
                "the model's buffers travel without noise. Keep them local, or freeze them."
            )
        if target := getattr(config.training.rule, "epsilon", None):
            self.config = self._meeting(target)
        _, self.aggregator, training = self.config.parts()
        self._local = self._accountant(training)
        self._central_noise = self._noise_on_the_sum()
        if config.privacy is not None:
            self.aggregator = private_mean(config, self._central_noise, participation.per_round)

    @property
    def hold(self) -> bool:
        """Whether there is any."""
        return self._local.guarantee is not None or self.config.privacy is not None

    def spent(self, messages_sent: np.ndarray, rounds: int) -> dict[str, Any]:
        """The privacy entries of a round's line."""
        entries = self._local.spent(messages_sent)
        if self.config.privacy is None:
            return entries
        central = self._central_epsilon(self._central_noise, rounds)
        return entries | {
            "central_epsilon": central,
            "delta": self.config.delta,
            "active_clients": int(np.count_nonzero(self._counts)),
        }

    def _accountant(self, training: LocalTraining) -> Accountant:
        config, counts = self.config, self._counts
        # A stage on batches or gradients alone does not stand between a clip and its noise.
        on_update = [defence for defence in config.defences if defence.overrides("apply")]
        rates, steps = np.zeros(len(counts)), np.zeros(len(counts), dtype=np.int64)
        for count in np.unique(counts[counts > 0]).tolist():
            schedule = training.schedule(min(count, config.max_examples or count))
            rates[counts == count], steps[counts == count] = schedule[0].stop / count, len(schedule)
        stages = training.rule, *on_update
        return Accountant(
            stages, rates, steps, config.delta, bypass=self._bypass, coupling=self._coupling
        )

    def _meeting(self, target: float) -> FederationConfig:
        """The most exposed client ends the run on `target`."""
        config, key = self.config, "training.rule.epsilon"
        if why := self._bypass or self._coupling:
            raise SettingError(key, f"no epsilon holds here: {why}")
        messages = self._participation.messages()

        def with_noise(multiplier: float) -> FederationConfig:
            noise = {"epsilon": None, "noise_multiplier": multiplier}
            rule = config.training.rule.model_copy(update=noise)
            return config.model_copy(
                update={"training": config.training.model_copy(update={"rule": rule})}
            )

        def spent(multiplier: float) -> float:
            guarantee = self._accountant(with_noise(multiplier).parts()[2]).guarantee
            if guarantee is None or guarantee.unit != "example":
                raise SettingError(key, "this rule declares no privacy_event to account for.")
            return guarantee.epsilon(messages, config.delta)

        return with_noise(_noise(target, spent, key))

    def _noise_on_the_sum(self) -> float:
        privacy, rounds = self.config.privacy, self.config.rounds
        if privacy is None:
            return 0.0
        if self._bypass:
            raise SettingError("privacy", f"no epsilon holds here: {self._bypass}")
        return privacy.noise_multiplier or _noise(
            privacy.epsilon or 0,
            lambda noise: self._central_epsilon(noise, rounds),
            "privacy.epsilon",
        )

    def _central_epsilon(self, multiplier: float, rounds: int) -> float:
        return epsilon(self._participation.rate, multiplier, rounds, self.config.delta)


def private_mean(config: FederationConfig, multiplier: float, per_round: int) -> PrivateMean:
    """The aggregator of a federation with `privacy`."""
    return PrivateMean(
        inner=config.parts()[1],
        settings=config.privacy,
        noise_multiplier=multiplier,
        expected_clients=per_round,
        seed=config.seed,
    )


def _noise(target: float, spent: Callable[[float], float], key: str) -> float:
    if (multiplier := noise_for(target, spent)) is None:
        raise SettingError(key, f"no amount of noise reaches {target:g} at this delta.")
    return multiplier


def _coupling(config: FederationConfig) -> str:
    """How the settings let one example shape more than its own gradient."""
    algorithm = config.parts()[0]
    if config.max_examples is not None:
        return "the accountant does not cover DP-SGD on a draw of max_examples."
    if any(defence.overrides(*TRAINING_STAGES) for defence in config.defences):
        return "a defence sees whole batches, so DP-SGD does not bound what one example changes."
    if not (algorithm.only_trains or isinstance(algorithm.privacy_event(), PostProcessing)):
        return "the client algorithm does not declare that it meets its examples in DP-SGD alone."
    return ""
