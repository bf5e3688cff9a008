"""The far end of a channel, as it is rebuilt from its last stage towards its first."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.channel.channel import Channel
from harness.channel.defences import Defence
from harness.channel.messages import joined
from harness.channel.payload import fingerprint, from_bytes
from harness.models.state import trainable_parameters
from harness.observation import Observation
from harness.privacy.distortion import Distortion

from ..derived import Decoded, Derived, Imitated, sees_update, without
from .trials import Layout, Map, Run

ON_UPDATE = "apply", "stand_in", "decode_update"


class Rest:
    """The stages that stay in the channel. Each new one goes before the others.

    Attributes:
        message: What they decode the payload to.
        source: What the stage is called that new ones stand for.
    """

    def __init__(self, seen: Observation) -> None:
        self._seen, self._compressor = seen, seen.channel.compressor
        like = joined(seen.update, seen.extras)
        self.layout, self.source = Layout(like), ""
        self.message = self.layout.flat(self._compressor.decompress(seen.payload, like=like))
        self._defences: list[Defence] = []
        self._payload: Tensor | None = None

    def add(self, *defences: Defence) -> None:
        self._defences[:0] = defences

    def derive(
        self, run: Run, declared: Distortion, imitation: Map | None = None, **more: Any
    ) -> None:
        more |= {"source": self.source, "code": self.layout.applying(run), "declared": declared}
        if imitation is None:
            self.add(Derived(**more))
        else:
            self.add(Imitated(imitation=self.layout.lifted(imitation), **more))

    def derive_mask(self, run: Run, declared: Distortion, **more: Any) -> None:
        self.derive(run, declared, partial(torch.mul, self.message != 0), **more)

    def derive_decoded(
        self, forward: Map, solve: Map, solve_nearby: Map, declared: Distortion, **more: Any
    ) -> None:
        maps = {"imitation": forward, "decode": solve, "decode_nearby": solve_nearby}
        more |= {name: self.layout.lifted(function) for name, function in maps.items()}
        code = self.layout.applying(lambda vector, _: forward(vector))
        self.add(Decoded(source=self.source, code=code, declared=declared, **more))

    def drop(self) -> None:
        """Take `message` for the payload, and keep only what runs within the client's steps."""
        self._defences = [rest for one in self._defences for rest in without(one, *ON_UPDATE)]
        self._compressor, self._payload = Channel().compressor, self.message

    @property
    def loss(self) -> Distortion:
        return self._channel().distortion()

    @property
    def only_masks(self) -> bool:
        is_mask = replace(self.loss, keeps_largest=False) == Distortion(masked=True)
        return is_mask and self._seen.clients is None

    def code(self) -> Run:
        return self.layout.sending(self._channel())

    def stand_in(self) -> Map:
        payload = from_bytes(self._seen.payload)[0] if self._payload is None else {}
        payload = {name: tensor.to(self.message.device) for name, tensor in payload.items()}
        return self.layout.lowered(self._channel().stand_in(payload))

    def observation(self) -> Observation:
        seen, payload = self._seen, self._seen.payload
        if self._payload is not None:
            origin = fingerprint(trainable_parameters(seen.model))
            payload, _ = Channel().send(self.layout.named(self._payload), origin=origin, seed=0)
        stages = {"defences": tuple(self._defences), "compressor": self._compressor}
        return replace(seen, channel=seen.channel.model_copy(update=stages), payload=payload)

    def _channel(self) -> Channel:
        on_update = list(filter(sees_update, self._defences))
        return Channel(defences=on_update, compressor=self._compressor)
