"""Central differential privacy: a trusted server clips each update, and adds noise to their sum.

McMahan et al., "Learning Differentially Private Recurrent Language Models", 2018, and for the
adaptive clip Andrew et al., "Differentially Private Learning with Adaptive Clipping", 2021.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import torch
from pydantic import Field, PositiveFloat, model_validator

from meta import Params

from ..aggregation.aggregator import Aggregator, Reply, ServerState
from ..aggregation.mean import WeightedSum
from ..core.randomness import torch_stream
from ..core.registry import Component, SettingError
from ..core.storage import under_prefix, with_prefix
from .mechanisms import noised


class CentralPrivacy(Component):
    """The setting `privacy`: a trusted server clips each update, and adds noise to their sum.

    This is DP-FedAvg (McMahan et al., 2018). Give `epsilon` or `noise_multiplier`. It changes a
    round in these ways:

    - Each client takes part independently, with the probability `clients_per_round / clients`. So a
      round's size varies, and a round with no client still adds its noise.
    - Each client counts once, whatever its size.
    - The noisy sum is divided by `clients_per_round`, however many replied. Drop-outs shorten the
      step, and the epsilon takes no credit for them.
    - The aggregator gets that mean as its only reply, which suits `mean`, `fedavgm`, `fedadagrad`,
      `fedadam` and `fedyogi`. Those that need more are refused: SCAFFOLD, FedNova, the robust
      aggregators, Flower strategy objects, and an aggregator of your own that does not declare
      `takes_only_the_mean`.
    - A model whose running statistics travel is refused, since they would have no noise. Keep them
      with `batch_norm="local"`, freeze them, or use GroupNorm.

    The guarantee compares two federations that differ by adding or removing one client, at a fixed
    sampling rate and denominator. It covers the global weights of every round, and what follows
    from them and public data. It does not hold against the server, so it covers no Observation. It
    assumes that who took part stays secret, so it does not cover the checkpoint or the counts of
    clients and bytes in `rounds.jsonl`, nor the files that `FederationConfig` lists.

    Each round's line has `central_epsilon`, `central_noise_multiplier`, `delta`, the number of
    `active_clients` that are sampled from, and the `clip` for the next round.

    Args:
        epsilon: What the whole run may spend. The noise follows from it.
        noise_multiplier: The standard deviation of the noise on the sum, in units of `clip`.
        clip: The bound on each update's L2 norm. With a `quantile`, it is where that bound starts.
        quantile: Makes the bound adapt, so that it leaves this share of the updates unclipped
            (Andrew et al., 2021). The epsilon includes the noisy count that it adapts by.
        clip_rate: How fast the bound adapts.
    """

    epsilon: PositiveFloat | None = None
    noise_multiplier: PositiveFloat | None = None
    clip: PositiveFloat = 1.0
    quantile: Annotated[float, Field(gt=0, lt=1)] | None = None
    clip_rate: PositiveFloat = 0.2

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise SettingError("", "give either epsilon or noise_multiplier.")
        if self.quantile is None and self.clip_rate != type(self).model_fields["clip_rate"].default:
            raise SettingError("clip_rate", "this needs a quantile for the clip to adapt to.")
        return self


@dataclass(eq=False)
class _ClippedSum:
    clip: float
    sum: WeightedSum
    unclipped: float = 0.0
    """Half a count for each update within the bound, less half for each that was not."""


class PrivateMean(Aggregator):
    """Hands `inner` one reply: the noisy sum of clipped updates, over the expected number of them.

    Its memory is the clip and `inner`'s own.
    """

    inner: Aggregator
    settings: CentralPrivacy
    noise_multiplier: float
    expected_clients: float
    seed: int

    needs_replies = False

    def initial_memory(self, server: ServerState, clients_per_round: int) -> tuple[float, Any]:
        if server.extras or not self.inner.takes_only_the_mean:
            raise SettingError(
                "privacy",
                "the server sees only a noisy mean of the updates, and this strategy needs more.",
            )
        return self.settings.clip, self.inner.initial_memory(server, 1)

    def start(self, server: ServerState) -> _ClippedSum:
        return _ClippedSum(server.memory[0], WeightedSum.empty(server))

    def add(self, total: _ClippedSum, reply: Reply) -> _ClippedSum:
        norm = math.hypot(*(torch.linalg.vector_norm(t.float()) for t in reply.update.values()))
        total.sum.add(reply, total.clip / max(norm, total.clip))
        total.unclipped += 0.5 if norm <= total.clip else -0.5
        return total

    def finish(self, total: _ClippedSum, server: ServerState) -> ServerState:
        generator = torch_stream(self.seed, "central noise", server.round)
        multiplier, clip, count = self.noise_multiplier, total.clip, self.expected_clients
        if self.settings.quantile is not None:
            # The count and the sum share one multiplier's worth of privacy (their Theorem 1).
            count_std = max(count / 20, multiplier)
            multiplier = (multiplier**-2 - (2 * count_std) ** -2) ** -0.5
            noise = count_std * float(torch.randn((), generator=generator))
            unclipped = min(max((total.unclipped + noise) / count + 0.5, 0), 1)
            clip *= math.exp(-self.settings.clip_rate * (unclipped - self.settings.quantile))
        noisy = noised(total.sum.update, multiplier * total.clip, generator)
        mean = Reply(0, 1, {name: tensor / count for name, tensor in noisy.items()})
        inner = replace(server, memory=server.memory[1])
        self.inner.weights_to_send(inner, [0])
        inner = self.inner.finish(self.inner.add(self.inner.start(inner), mean), inner)
        return replace(inner, memory=(clip, inner.memory))

    def facts(self, server: ServerState) -> dict[str, Any]:
        clip, memory = server.memory
        own = {"clip": clip, "central_noise_multiplier": self.noise_multiplier}
        return self.inner.facts(replace(server, memory=memory)) | own

    def save_memory(self, memory: tuple[float, Any]) -> tuple[Params, list[str]]:
        tensors, unsaved = self.inner.save_memory(memory[1])
        clip = torch.tensor(memory[0], dtype=torch.float64)
        return with_prefix("inner", tensors) | {"clip": clip}, unsaved

    def load_memory(self, initial: tuple[float, Any], tensors: Params) -> tuple[float, Any]:
        inner = self.inner.load_memory(initial[1], under_prefix("inner", tensors))
        return float(tensors["clip"]), inner
